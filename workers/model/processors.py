# OLD
from workers.compat.transformers import open_processor
from workers.model.vision.processors import load_image_processor, supports_images

__all__ = ["load_image_processor", "open_processor", "supports_images"]
