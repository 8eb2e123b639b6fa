"""Loads a vision-language model's processor, with the job's tokenizer and its pixel budget."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedTokenizerBase
from transformers.utils import is_torchvision_available

from workers.data.images.processor import ImageProcessor
from workers.errors import InputError, first_line
from workers.model.pretrained import load_config, load_tokenizer, loading
from workers.sections import Model, Vision
from workers.sections.vision import PROCESSOR_FILE
from workers.storage import Folder, is_remote

_VIDEO = "video_processor"


def supports_images(model_spec: Model, config: Any = None) -> bool:
    """`config` is the model's, for a caller that has loaded it."""
    return (
        not model_spec.init
        and type(config or load_config(model_spec)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def load_image_processor(
    model_spec: Model, vision: Vision | None, tokenizer: PreTrainedTokenizerBase = None
) -> ImageProcessor | None:
    """None for a job of text alone. Saving its processor saves the tokenizer too."""
    if not vision:
        return None
    tokenizer = tokenizer or load_tokenizer(model_spec, vision)
    if vision.encoder:
        from workers.model.llava import Joining

        processor = Joining(model_spec, vision.encoder).processor(tokenizer)
    else:
        processor = _own_processor(model_spec, inherits=not vision.max_pixels)
    processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    if vision.max_pixels:
        _set_budget(processor.image_processor, vision.max_pixels)
    return ImageProcessor(processor)


def _own_processor(model_spec: Model, inherits: bool) -> Any:
    """An adapter's processor has the budget that it was trained with."""
    if not supports_images(model_spec):
        raise InputError(
            f"model.name: {model_spec.name} takes no images. Name a vision-language model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct, or give it an encoder with vision.encoder."
        )
    key, name, revision = "model.name", str(model_spec.name), model_spec.revision
    if inherits and model_spec.adapter and Folder(model_spec.adapter).has(PROCESSOR_FILE):
        key, name, revision = "model.adapter", model_spec.adapter, None
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        raise InputError(
            f"{key}: {name} has no processor for images. Copy its base's there, or train it with "
            "vision: {}, which saves one."
        )
    kind = type(load_config(model_spec))
    with loading(key, name), Folder(name).fetched() if is_remote(name) else nullcontext(name) as place:
        try:
            processor = open_processor(str(place), kind, revision, model_spec.trust_remote_code)
        except ImportError as error:
            raise InputError(
                f"{key}: the processor of {name} needs more packages ({first_line(error)}). "
                "Run: pip install 'lora-orchestrator[vision]'"
            ) from None
    if not (getattr(processor, "image_token", None) and hasattr(processor, "image_processor")):
        raise InputError(
            f"{key}: {name} has no processor that puts images among the tokens. Name a model that has."
        )
    return processor


def open_processor(place: str, config_class: type, revision: str | None = None, trusted: bool = False) -> Any:
    """A processor's video half needs torchvision, and is never used here, so it may be left out."""
    options: dict[str, Any] = {"trust_remote_code": trusted} | ({"revision": revision} if revision else {})
    kind = transformers.PROCESSOR_MAPPING.get(config_class, None)
    if is_torchvision_available() or not kind or _VIDEO not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(place, **options)
    others = [name for name in kind.get_attributes() if name != _VIDEO]

    def save_pretrained(processor: Any, folder: Any) -> None:
        kind.save_pretrained(processor, folder)
        processor.image_processor.save_pretrained(folder)  # from which a later reader makes the video half

    changes = {"get_attributes": classmethod(lambda _: others), "save_pretrained": save_pretrained}
    without: Any = type(kind.__name__, (kind,), changes)
    return without.from_pretrained(place, video_processor=None, **options)


def _set_budget(images: Any, most: int) -> None:
    """In the processor's own settings, so that it is saved, and holds wherever the model is used."""
    size = images.size
    if tiles := getattr(images, "max_image_size", None):  # Idefics3 and SmolVLM
        side = tiles["longest_edge"]
        _check_budget(most, side**2)
        size.longest_edge = min(size.longest_edge, math.isqrt(most) // side * side)
        images.do_image_splitting &= size.longest_edge > side
    elif getattr(images, "merge_size", None) and size.longest_edge:  # Qwen's "edges" are areas
        _check_budget(most, (images.patch_size * images.merge_size) ** 2)
        size.longest_edge, size.shortest_edge = min(size.longest_edge, most), min(size.shortest_edge, most)
        for name, value in (("max_pixels", size.longest_edge), ("min_pixels", size.shortest_edge)):
            if getattr(images, name, None):
                setattr(images, name, value)
    else:
        raise InputError("vision.max_pixels: this model's processor fixes its images' size. Remove the key.")


def _check_budget(most: int, least: int) -> None:
    if most < least:
        raise InputError(f"vision.max_pixels is {most}, but this model takes at least {least}. Raise it.")
