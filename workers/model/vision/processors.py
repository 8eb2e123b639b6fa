"""Loads a vision-language model's processor, with the job's tokenizer and `vision.max_pixels`."""

from pathlib import Path

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from workers.compat.transformers import open_processor, set_max_pixels
from workers.data.images.processor import ImageProcessor
from workers.errors import InputError, first_line
from workers.model.pretrained import load_config, load_tokenizer, open_source
from workers.sections import Model, Vision
from workers.sections.vision import PROCESSOR_FILE
from workers.storage import Folder


def supports_images(model_spec: Model, config: PreTrainedConfig | None = None) -> bool:
    """Tells whether this is a vision-language model. Pass its `config` to save loading it again."""
    if model_spec.init:
        return False
    return type(config or load_config(model_spec)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_image_processor(
    model_spec: Model, vision: Vision | None, tokenizer: PreTrainedTokenizerBase | None = None
) -> ImageProcessor | None:
    """Returns None for a text-only job. Saving the processor saves the tokenizer too."""
    if not vision:
        return None
    tokenizer = tokenizer or load_tokenizer(model_spec, vision)
    if vision.encoder:
        from workers.model.vision.llava import LlavaBuilder

        processor = LlavaBuilder(model_spec, vision.encoder).processor(tokenizer)
    else:
        processor = _load_processor(model_spec, prefer_adapter=not vision.max_pixels)
    processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    if vision.max_pixels:
        set_max_pixels(processor.image_processor, vision.max_pixels)
    return ImageProcessor(processor)


def _load_processor(model_spec: Model, prefer_adapter: bool) -> ProcessorMixin:
    """Loads the model's processor or, with `prefer_adapter`, the adapter's, which has its `max_pixels`."""
    if not supports_images(model_spec):
        raise InputError(
            f"model.name: {model_spec.name} takes no images. Name a vision-language model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct, or give it an encoder with vision.encoder."
        )
    key, name, revision = "model.name", str(model_spec.name), model_spec.revision
    if prefer_adapter and model_spec.adapter and Folder(model_spec.adapter).has(PROCESSOR_FILE):
        key, name, revision = "model.adapter", model_spec.adapter, None
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        raise InputError(
            f"{key}: {name} has no processor for images. Copy its base's there, or train it with "
            "vision: {}, which saves one."
        )
    config_class = type(load_config(model_spec))
    with open_source(key, name) as source:
        try:
            processor = open_processor(source, config_class, revision, model_spec.trust_remote_code)
        except ImportError as error:
            raise InputError(
                f"{key}: the processor of {name} needs more packages ({first_line(error)}). "
                "Run: pip install 'lora-orchestrator[vision]'"
            ) from None
    if not (getattr(processor, "image_token", None) and hasattr(processor, "image_processor")):
        raise InputError(f"{key}: {name} has no processor that makes image tokens. Name a model that has.")
    return processor
