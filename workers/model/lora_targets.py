"""Chooses the modules that LoRA adapts. Every name in the spec must match something."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workers.compat.peft import refused_names
from workers.errors import InputError, nearest
from workers.model.direct_reads import is_read_directly
from workers.model.vision.parts import modules_of, parts_in, text_modules
from workers.sections import Lora, Modes


def resolve_targets(model: PreTrainedModel, lora: Lora, modes: Modes | None = None) -> list[str]:
    """Returns PEFT's `target_modules`: short names, unless they also match outside the adapted parts."""
    adapted = parts_in(modes, "lora") if modes else ["language"]
    modules = modules_of(model, *adapted)
    with_weights = [name for name, module in modules.items() if name and list(module.parameters())]
    saved = _match("lora.modules_to_save", lora.modules_to_save, with_weights)
    linear = [name for name in _linear_layers(model, modules) if not is_read_directly(model, name)]
    refused = refused_names(model, set(_short_names(linear)))
    linear = [name for name in linear if name.rpartition(".")[2] not in refused]
    chosen = linear if lora.targets == "all-linear" else _match("lora.targets", lora.targets, linear)
    chosen = [name for name in chosen if not any(f"{name}.".startswith(f"{parent}.") for parent in saved)]
    if not chosen:
        raise InputError("lora.modules_to_save covers every target. Set lora: null to train all weights.")
    for part in adapted:
        if not modules_of(model, part).keys() & set(chosen):
            raise InputError(f"vision.train.{part} is lora, but lora.targets has no layer in it. Change one.")
    short = _short_names(chosen)
    short_matches = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    return short if short_matches == set(chosen) else chosen


def check_quantizable(model: PreTrainedModel, lora: Lora, only_language: bool = False) -> None:
    if getattr(model.config, "quantization_config", None):
        raise InputError("model.quantization: this model's weights are quantized already. Remove the key.")
    for name in _linear_layers(model, text_modules(model) if only_language else dict(model.named_modules())):
        if is_read_directly(model, name):
            raise InputError(
                f"model.quantization: this model reads the weights of {name} directly, "
                "so they cannot be quantized. Remove the key."
            )
        if saved := next((key for key in lora.modules_to_save if f".{key}." in f".{name}."), None):
            raise InputError(
                f'lora.modules_to_save: "{saved}" cannot be trained, since model.quantization covers {name}. '
                "Name it in lora.targets instead."
            )


def _linear_layers(model: PreTrainedModel, modules: dict[str, nn.Module]) -> list[str]:
    head = model.get_output_embeddings()  # which is neither adapted nor quantized
    return [name for name, m in modules.items() if isinstance(m, nn.Linear | Conv1D) and m is not head]


def _match(key: str, suffixes: list[str], names: list[str]) -> list[str]:
    for suffix in suffixes:
        if not any(f".{name}".endswith(f".{suffix}") for name in names):
            choices = _short_names(names)
            match = nearest(suffix, choices)
            fix = f'Did you mean "{match}"?' if match else "Name one of those."
            listed = ", ".join(choices)
            raise InputError(f'{key}: "{suffix}" is none of the modules it can name ({listed}). {fix}')
    return [name for name in names if any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)]


def _short_names(names: list[str]) -> list[str]:
    return sorted({part for name in names if not (part := name.rpartition(".")[2]).isdigit()})
