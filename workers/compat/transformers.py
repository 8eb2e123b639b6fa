"""transformers' internals. Data preparation imports this module, so model code is imported only on use."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import transformers

from workers.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin


def attn_implementation(config: "PreTrainedConfig") -> str:
    return str(config._attn_implementation)


def can_set_attn_implementation(model: "PreTrainedModel") -> bool:
    """False for an older model that picks its attention class when it is built."""
    return bool(model._can_set_attn_implementation())


def eager_attention(module: "nn.Module") -> "Callable[..., tuple[Tensor, Any]]":
    """The layer's eager attention, which each model defines in its own file and does not register."""
    return sys.modules[type(module).__module__].eager_attention_forward  # type: ignore[no-any-return]


class MixerFunctions(NamedTuple):
    """A wrapper for each kind of function in `MIXER_FUNCTIONS`. It is given that function first."""

    convolution: Callable[..., Any]
    delta_rule: Callable[..., Any]
    state_space: Callable[..., Any]
    fused_mixer: Callable[..., Any]


# Each modeling file has its own copy of those that it needs, and no registry offers them.
MIXER_FUNCTIONS = {
    "causal_conv1d_fn": "convolution",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_chunk_scan": "state_space",
    "mamba2_split_conv1d_scan_combined": "fused_mixer",
}


class _Wrapped(partial[Any]):
    """A function in a wrapper. A registered model has a copy of this module, which adds one of its own."""

    wrapped_by: tuple[str, ...]


def wrap_mixer_functions(model: "nn.Module", wrappers: MixerFunctions) -> None:
    """Wraps, once in a process, the convolutions and scans of the files that define the model's layers."""
    for file in {base.__module__ for module in model.modules() for base in type(module).__mro__}:
        defined = vars(sys.modules[file]) if file in sys.modules else {}
        for name, kind in MIXER_FUNCTIONS.items():
            wrapped_by = getattr(native := defined.get(name), "wrapped_by", ())
            if callable(native) and __name__ not in wrapped_by:
                defined[name] = _Wrapped(getattr(wrappers, kind), native)
                defined[name].wrapped_by = (*wrapped_by, __name__)


def unset_deepspeed_config() -> None:
    """Makes transformers forget ZeRO, which would otherwise change how it loads, generates and saves."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()


@contextmanager
def zero3_init(deepspeed_config: dict[str, Any]) -> Iterator[None]:
    """Makes `from_pretrained` partition the weights as it loads them."""
    from deepspeed.runtime.zero import GatheredParameters
    from transformers.integrations import HfDeepSpeedConfig

    tie_weights = transformers.PreTrainedModel.tie_weights

    def tie_gathered(model: "PreTrainedModel", missing_keys: set[str] | None = None, **options: Any) -> None:
        """A saved head is tied only if it equals the embeddings, and two empty placeholders always do."""
        pairs = model.all_tied_weights_keys.items() if missing_keys is not None else []
        saved = sorted({name for pair in pairs if not set(pair) & (missing_keys or set()) for name in pair})
        with GatheredParameters([model.get_parameter(name) for name in saved]):
            tie_weights(model, missing_keys, **options)

    _keep_alive = HfDeepSpeedConfig(deepspeed_config)  # transformers holds only a weak reference
    try:
        with mock.patch.object(transformers.PreTrainedModel, "tie_weights", tie_gathered):
            yield
    finally:
        unset_deepspeed_config()


def drop_unused_renamings(model: "PreTrainedModel") -> None:
    """Saving reverses each renaming that loading made. After ZeRO-3, it would reverse unused ones too."""
    from transformers.core_model_loading import WeightConverter

    if rules := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [r for r in rules if isinstance(r, WeightConverter) or r.was_used()]


def fill_llava(llava: "PreTrainedModel", encoder: "PreTrainedModel", language: "PreTrainedModel") -> None:
    """Fills a LLaVA skeleton with two loaded models and a new connector, without copying any weights."""
    from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

    llava.config.vision_config = encoder.config
    llava.config.text_config = language.config
    llava.generation_config = language.generation_config
    llava.model.vision_tower = encoder
    llava.model.language_model = language.base_model
    llava.model.multi_modal_projector = LlavaMultiModalProjector(llava.config).to(language.dtype)
    llava.lm_head = language.get_output_embeddings()


def open_processor(
    source: str, config_class: type, revision: str | None = None, trusted: bool = False
) -> "ProcessorMixin":
    """Loads a processor. Without torchvision, which is optional, it leaves out the unused video processor."""
    options: dict[str, Any] = {"trust_remote_code": trusted} | ({"revision": revision} if revision else {})
    base = transformers.PROCESSOR_MAPPING.get(config_class, None)
    has_torchvision = transformers.utils.is_torchvision_available()
    if has_torchvision or not base or "video_processor" not in base.get_attributes():
        return transformers.AutoProcessor.from_pretrained(source, **options)
    attributes = [name for name in base.get_attributes() if name != "video_processor"]

    def save_pretrained(processor: "ProcessorMixin", folder: str) -> None:
        base.save_pretrained(processor, folder)
        processor.image_processor.save_pretrained(folder)  # a reader builds its video processor from this

    overrides = {"get_attributes": classmethod(lambda _: attributes), "save_pretrained": save_pretrained}
    without_video: Any = type(base.__name__, (base,), overrides)
    return without_video.from_pretrained(source, video_processor=None, **options)


def set_max_pixels(processor: "BaseImageProcessor", max_pixels: int) -> None:
    """Writes the limit into the processor's own settings, so that it is saved with the model."""
    size = processor.size
    if tile := getattr(processor, "max_image_size", None):  # Idefics3 and SmolVLM
        side = tile["longest_edge"]
        _check_max_pixels(max_pixels, side**2)
        size.longest_edge = min(size.longest_edge, math.isqrt(max_pixels) // side * side)
        processor.do_image_splitting &= size.longest_edge > side
    elif getattr(processor, "merge_size", None) and size.longest_edge:  # Qwen's "edges" are areas
        _check_max_pixels(max_pixels, (processor.patch_size * processor.merge_size) ** 2)
        size.longest_edge = min(size.longest_edge, max_pixels)
        size.shortest_edge = min(size.shortest_edge, max_pixels)
        for name, value in (("max_pixels", size.longest_edge), ("min_pixels", size.shortest_edge)):
            if getattr(processor, name, None):
                setattr(processor, name, value)
    else:
        raise InputError("vision.max_pixels: this model's processor fixes its images' size. Remove the key.")


def _check_max_pixels(value: int, minimum: int) -> None:
    if value < minimum:
        raise InputError(f"vision.max_pixels is {value}, but this model takes at least {minimum}. Raise it.")
