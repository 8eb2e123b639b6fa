"""Which modules LoRA adapts. Every name in the spec must match something."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workers.errors import InputError, nearest
from workers.model.parts import modules_of, parts_in, text_modules
from workers.sections import Lora, Modes


def resolve_targets(model: PreTrainedModel, lora: Lora, modes: Modes | None = None) -> list[str]:
    """The names to give PEFT: short ones, unless they would also match outside the adapted parts."""
    adapted = parts_in(modes, "lora") if modes else ["language"]
    modules = modules_of(model, *adapted)
    weighted = [name for name, module in modules.items() if name and any(True for _ in module.parameters())]
    saved = _match("lora.modules_to_save", lora.modules_to_save, weighted)
    linear = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not _is_fused(model, name)
    ]
    chosen = linear if lora.targets == "all-linear" else _match("lora.targets", lora.targets, linear)
    chosen = [name for name in chosen if not any(f"{name}.".startswith(f"{whole}.") for whole in saved)]
    if not chosen:
        raise InputError("lora.modules_to_save covers every target. Set lora: null to train all weights.")
    for part in adapted:
        if not modules_of(model, part).keys() & set(chosen):
            raise InputError(f"vision.train.{part} is lora, but lora.targets has no layer in it. Change one.")
    short = _last_parts(chosen)
    everywhere = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    return short if everywhere == set(chosen) else chosen


def check_quantizable(model: PreTrainedModel, lora: Lora, only_language: bool = False) -> None:
    if getattr(model.config, "quantization_config", None):
        raise InputError("model.quantization: this model's weights are quantized already. Remove the key.")
    for name, module in text_modules(model).items() if only_language else model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module is model.get_output_embeddings():
            continue
        if _is_fused(model, name):
            raise InputError(
                f"model.quantization: this model reads the weights of {name} directly, "
                "so they cannot be packed. Remove the key."
            )
        if saved := next((one for one in lora.modules_to_save if f".{one}." in f".{name}."), None):
            raise InputError(
                f'lora.modules_to_save: "{saved}" cannot be trained, since model.quantization rounds {name}. '
                "Name it in lora.targets instead."
            )


def _is_fused(model: PreTrainedModel, name: str) -> bool:
    """These weights are read without calling the module, as by a state-space mixer, so LoRA has no effect."""
    parent, _, leaf = name.rpartition(".")
    holder = model.get_submodule(parent)
    return leaf in ("out_proj", "dt_proj") and (
        hasattr(holder, "A_log") or type(holder) is nn.MultiheadAttention
    )


def _match(key: str, wanted: list[str], names: list[str]) -> list[str]:
    for suffix in wanted:
        if not any(f".{name}".endswith(f".{suffix}") for name in names):
            real = _last_parts(names)
            match = nearest(suffix, real)
            fix = f'Did you mean "{match}"?' if match else "Name one of those."
            raise InputError(
                f'{key}: "{suffix}" is none of the modules it can name ({", ".join(real)}). {fix}'
            )
    return [name for name in names if any(f".{name}".endswith(f".{suffix}") for suffix in wanted)]


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({part for name in names if not (part := name.rpartition(".")[2]).isdigit()})
