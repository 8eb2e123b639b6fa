"""Refuses what cannot be trained on a quantized base, before any weights are downloaded."""

import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from workers.errors import InputError
from workers.model.direct_reads import is_read_directly
from workers.model.experts import expert_stacks
from workers.model.load import load_skeleton
from workers.model.pretrained import explain_load_errors, load_config
from workers.model.quantization import is_quantized, linear_layers
from workers.model.standalone.quantization import (
    BITSANDBYTES,
    keeps_quantization,
    stored_method,
    stored_quantizer,
)
from workers.model.vision.parts import modules_of, parts_in, text_modules
from workers.model.weight_bytes import quantize_skeleton
from workers.sections import Model
from workers.spec import Spec

_USE_THE_ORIGINAL = "Name the model that it was made from, and set model.quantization: nf4 to save memory"


def check_quantization(spec: Spec) -> None:
    if not is_quantized(spec.model):
        return
    method = stored_method(load_config(spec.model))
    if method:
        _check_stored(spec, method)
    model = load_skeleton(spec.model, spec.vision)
    linear = linear_layers(model)
    exact = [name for name in linear if is_read_directly(model, name)]
    exact += [name for name in linear if model.get_submodule(name) is model.get_output_embeddings()]
    quantize_skeleton(model, spec)
    quantized = [name for name, weight in model.named_parameters() if _is_packed(weight)]
    if method == BITSANDBYTES:
        if name := next((name for name in exact if f"{name}.weight" in quantized), None):
            raise _refusal(spec.model, method, f"even in {name}, whose weight training must read as it is")
        _check_experts_load(spec.model, model)
    cause = f"{spec.model.name} is stored in {method}" if method == BITSANDBYTES else "model.quantization"
    for saved in spec.lora.modules_to_save if spec.lora else []:
        if name := next((name for name in quantized if f".{saved}." in f".{name}"), None):
            raise InputError(
                f'lora.modules_to_save: "{saved}" cannot be trained, since {name} is quantized ({cause}). '
                "Name it in lora.targets instead."
            )
    for part in parts_in(spec.modes, "full"):
        if modules_of(model, part).keys() & {name.rpartition(".")[0] for name in quantized}:
            raise InputError(
                f"vision.train.{part} is full, but its weights are quantized ({cause}). Set it to lora."
            )


def _is_packed(weight: nn.Parameter) -> bool:
    return not vars(weight).keys().isdisjoint(("stored_bytes", "quant_state", "SCB"))


def _check_stored(spec: Spec, method: str) -> None:
    model_spec, config = spec.model, load_config(spec.model)
    if method != BITSANDBYTES and keeps_quantization(config):
        raise _refusal(model_spec, method, "which cannot be trained here, nor dequantized as it loads")
    stored = f"{model_spec.name} is stored quantized, in {method}"
    if spec.compute.strategy == "zero3":
        raise InputError(f"compute.strategy: {stored}, which zero3 cannot partition. Set it to ddp or zero2.")
    if method != BITSANDBYTES:
        if problem := next(_dequantizing_problems(spec), None):
            raise _refusal(model_spec, method, problem)
    elif model_spec.quantization:
        raise InputError(f"model.quantization: {stored}. Remove the key.")
    elif not spec.lora:
        raise InputError(
            f"lora: null trains all weights, but {stored}. Use LoRA, or name the original model."
        )
    elif not find_spec("bitsandbytes"):
        raise InputError(f"model.name: {stored}. Run: pip install 'lora-orchestrator[bitsandbytes]'")
    else:
        with explain_load_errors("model.name", str(model_spec.name)):
            stored_quantizer(config)


def _dequantizing_problems(spec: Spec) -> Iterator[str]:
    """Finds the checkpoints for which transformers would give wrong weights, and at most a warning."""
    if name := next((name for name in _tensor_names(spec.model) if name.endswith(".weight_scale")), None):
        yield f"with scales that transformers does not apply, such as {name}"
    stored = stored_quantizer(load_config(spec.model)).quantization_config
    if not (block := getattr(stored, "weight_block_size", None)):
        return
    # It takes the block size from the number of scales, which is wrong if the last block is a partial one.
    model = load_skeleton(spec.model, spec.vision)
    language, skipped = text_modules(model), stored.modules_to_not_convert
    layers = [
        name
        for name in linear_layers(model)
        if language.get(name) not in (None, model.get_output_embeddings())
    ]
    weights = {name: model.get_parameter(f"{name}.weight") for name in layers} | expert_stacks(model)
    for name, weight in weights.items():
        is_partial = any(
            size > side and size % side for size, side in zip(weight.shape[-2:], block, strict=True)
        )
        if is_partial and should_convert_module(name, skipped):
            yield f"in blocks of {list(block)} that do not divide {name}, which transformers cannot undo"


def _check_experts_load(model_spec: Model, model: PreTrainedModel) -> None:
    """Experts that were quantized as separate layers, by transformers 4, cannot be fused into one tensor."""
    holders = {name.split(".")[-2] for name in expert_stacks(model)}
    for name in _tensor_names(model_spec) if holders else []:
        if re.search(r"\.(absmax|SCB)$", name) and holders & set(name.split(".")):
            raise _refusal(model_spec, BITSANDBYTES, "with experts in a layout that transformers cannot load")


def _tensor_names(model_spec: Model) -> list[str]:
    """Reads the index, or a local file's header. For one file on the Hub, only loading it will tell."""
    name = str(model_spec.name)
    with explain_load_errors("model.name", name):
        options = {"revision": model_spec.revision, "_raise_exceptions_for_missing_entries": False}
        if index := cached_file(name, SAFE_WEIGHTS_INDEX_NAME, **options):
            return list(json.loads(Path(index).read_bytes()).get("weight_map", []))
    try:
        with safe_open(Path(name, SAFE_WEIGHTS_NAME), "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return []


def _refusal(model_spec: Model, method: str, problem: str) -> InputError:
    return InputError(
        f"model.name: {model_spec.name} is stored quantized, in {method}, {problem}. {_USE_THE_ORIGINAL}."
    )
