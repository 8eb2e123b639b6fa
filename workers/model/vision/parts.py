"""Sorts a model's modules into its parts: the language model, the vision encoder and the connector."""

import re

from torch import nn
from transformers import PreTrainedModel

from workers.errors import InputError
from workers.sections import Modes
from workers.spec import Spec

_CONNECTOR = re.compile(r"merger|projector|connector|adapter")  # some models keep it inside the encoder
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The language model's modules by name, which leaves out any vision or audio tower."""
    has_towers = model.config.get_text_config() is not model.config
    roots = [model.get_decoder(), model.get_output_embeddings()] if has_towers else [model]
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
    """The head, the encoder and the connector. The last two are small, and may be trained in full."""
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module is head]
    return names + _outermost(model, modules_of(model, "encoder", "connector"), strict=False)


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
