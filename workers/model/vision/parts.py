"""Sorts a model's modules into its parts: the language model, the vision encoder and the connector."""

import re

from torch import nn
from transformers import PreTrainedModel

from workers.errors import InputError
from workers.model.tensor_names import has_towers
from workers.sections import Modes
from workers.spec import Spec

_CONNECTOR = re.compile(r"merger|projector|connector|adapter")  # some models keep it inside the encoder
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The language model's modules by name, which leaves out any vision or audio tower."""
    roots = [model.get_decoder(), model.get_output_embeddings()] if has_towers(model) else [model]
    inside = {module for root in roots for module in root.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def modules_of(model: PreTrainedModel, *parts: str) -> dict[str, nn.Module]:
    """The modules of these parts, by name. A parent of several parts counts as the connector."""
    if set(parts) <= {"language"}:  # a text-only model has no other part
        return text_modules(model) if parts else {}
    language, encoder_root = text_modules(model), model.get_encoder("image")
    children = [] if encoder_root is model else encoder_root.named_children()
    encoder = {encoder_root} - {model} | {
        module for name, child in children if not _CONNECTOR.search(name) for module in child.modules()
    }

    def part(name: str, module: nn.Module) -> str | None:
        if name in language:
            return "language"
        if module in encoder:
            return "encoder"
        return None if "audio" in name else "connector"

    return {name: module for name, module in model.named_modules() if part(name, module) in parts}


def parts_in(modes: Modes, mode: str) -> list[str]:
    return [part for part, part_mode in modes.items() if part_mode == mode]


def train_in_full(model: PreTrainedModel, spec: Spec) -> None:
    """Freezes everything but the parts that a job with `lora: null` trains."""
    model.requires_grad_(False)
    for module in modules_of(model, *parts_in(spec.modes, "full")).values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(True)


def modules_to_save(model: PreTrainedModel, modes: Modes) -> list[str]:
    """The fewest modules that cover the parts which an adapter trains in full."""
    return _outermost(model, modules_of(model, *parts_in(modes, "full")), strict=True)


def unquantized_modules(model: PreTrainedModel) -> list[str]:
    """The head, and all outside the language model, which is small and may be trained in full."""
    head, language = model.get_output_embeddings(), text_modules(model)
    names = [name for name, module in model.named_modules() if module is head]
    others = {name: module for name, module in model.named_modules() if name not in language}
    return names + _outermost(model, others, strict=False)


def release_encoders(base: PreTrainedModel, spec: Spec) -> None:
    """Frees the frozen weights of the encoders, which LoRA on text neither runs nor saves.

    Their modules stay, so that names select what they select in the whole model. ZeRO-3 keeps the weights,
    since it has partitioned them.
    """
    if spec.lora and not spec.vision and spec.compute.strategy != "zero3":
        for parameter in (p for encoder in _encoders(base).values() for p in encoder.parameters()):
            if not parameter.requires_grad:
                parameter.data = parameter.new_empty((0,) * parameter.ndim)


def released_modules(base: PreTrainedModel) -> list[str]:
    encoders = _encoders(base)
    return [name for name in encoders if any(not p.numel() for p in encoders[name].parameters())]


def _encoders(model: PreTrainedModel) -> dict[str, nn.Module]:
    found = {model.get_encoder(kind) for kind in ("image", "audio")} if has_towers(model) else set()
    return {name: module for name, module in model.named_modules() if name and module in found}


def _outermost(model: PreTrainedModel, wanted: dict[str, nn.Module], strict: bool) -> list[str]:
    """Names the outermost modules with weights that lie wholly within `wanted`."""
    inside = set(wanted.values())
    names: list[str] = []
    for name, module in wanted.items():
        if any(name.startswith(f"{parent}.") for parent in names):
            continue
        if inside.issuperset(module.modules()) and not isinstance(module, _CONTAINERS):
            if any(True for _ in module.parameters()):
                names.append(name)
        elif strict and (stray := next(module.named_parameters(name, recurse=False), None)):
            raise InputError(
                f"vision.train: an adapter cannot hold {stray[0]}, so that part cannot be trained in full "
                "beside LoRA. Set it to lora, or set lora: null."
            )
    return names
