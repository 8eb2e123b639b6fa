"""Chooses the weights that `model.quantization` covers."""

import re
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from workers.model.direct_reads import is_read_directly
from workers.model.experts import expert_stacks, router_layers
from workers.model.pretrained import load_config
from workers.model.standalone import Settings
from workers.model.standalone.names import has_towers
from workers.model.standalone.quantization import keeps_quantization, stored_method
from workers.model.vision.parts import text_modules, unquantized_modules
from workers.sections import Model


def is_quantized(model_spec: Model) -> bool:
    """Whether the base is stored quantized, or will be quantized as it loads."""
    return bool(model_spec.quantization or (model_spec.name and stored_method(load_config(model_spec))))


def quantization_settings(skeleton: PreTrainedModel, model_spec: Model) -> Settings:
    """The keys of generation.json that say which weights are quantized.

    `unquantized` lists the layers that bitsandbytes is to skip. `quantized_weights` is a regular expression
    for the weights that it cannot reach: experts, and all of a checkpoint that is dequantized first.
    """
    config = load_config(model_spec)
    method = stored_method(config)
    settings: Settings = {"stored_quantization": method} if method else {}
    if not model_spec.quantization or keeps_quantization(config):
        return settings
    covered, towers = text_modules(skeleton), has_towers(skeleton)
    linear = [name for name in linear_layers(skeleton) if name in covered]
    # transformers by itself quantizes a router that is a plain linear layer.
    routers = router_layers(skeleton) if model_spec.quantize_experts else set()
    exact = {_within_layer(name) for name in linear if name in routers or is_read_directly(skeleton, name)}
    usual = unquantized_modules(skeleton) if towers else HfQuantizer.get_modules_to_not_convert(skeleton)
    skipped = sorted({*usual, *exact}) if exact or towers else None
    stacks = expert_stacks(skeleton) if model_spec.quantize_experts else {}
    weights = [name for name in stacks if name.rpartition(".")[0] in covered]
    if method:
        left = HfQuantizer.get_modules_to_not_convert(
            skeleton, [*usual, *exact], skeleton._keep_in_fp32_modules
        )
        weights += [f"{name}.weight" for name in linear if should_convert_module(name, left)]
    return settings | {
        "quantize_experts": model_spec.quantize_experts,
        "unquantized": skipped,
        "quantized_weights": _pattern(weights),
    }


def linear_layers(model: nn.Module) -> list[str]:
    """Names the layers of the kinds that transformers has bitsandbytes replace."""
    return [name for name, m in model.named_modules() if type(m) is nn.Linear or isinstance(m, Conv1D)]


def _within_layer(name: str) -> str:
    """Cuts off the layer's own path, so that one name stands for this module in every layer."""
    parts = re.split(r"\.\d+\.", name, maxsplit=1)
    return parts[-1] if len(parts) > 1 else ".".join(name.split(".")[-2:])


def _pattern(names: Iterable[str]) -> str | None:
    choices = sorted({re.sub(r"\.\d+\.", r".\\d+.", name) for name in names})
    return rf"\b({'|'.join(choices)})$" if choices else None
