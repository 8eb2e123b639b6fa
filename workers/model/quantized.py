# OLD
from workers.compat.bitsandbytes import patch_quantized_layers as make_trainable

__all__ = ["make_trainable"]
