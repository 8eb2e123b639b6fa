"""Which of a model's modules are its language model, its vision encoder and the connector between them."""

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
    """A module that holds several parts counts as the connector's, since any weight of its own is."""
    if set(parts) <= {"language"}:  # which any model has
        return text_modules(model) if parts else {}
    language, tower = text_modules(model), model.get_encoder("image")
    children = [] if tower is model else tower.named_children()
    encoder = {tower} - {model} | {
        module for name, child in children if not _CONNECTOR.search(name) for module in child.modules()
    }

    def part(name: str, module: nn.Module) -> str | None:
        if name in language:
            return "language"
        return "encoder" if module in encoder else None if "audio" in name else "connector"

    return {name: module for name, module in model.named_modules() if part(name, module) in parts}


def parts_in(modes: Modes, mode: str) -> list[str]:
    return [part for part, own in modes.items() if own == mode]


def train_in_full(model: PreTrainedModel, spec: Spec) -> None:
    """For `lora: null`."""
    model.requires_grad_(False)
    for module in modules_of(model, *parts_in(spec.modes, "full")).values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(True)


def saved_whole(model: PreTrainedModel, modes: Modes) -> list[str]:
    """The fewest modules that cover the parts which an adapter trains in full."""
    return _covering(model, modules_of(model, *parts_in(modes, "full")), strict=True)


def unquantized(model: PreTrainedModel) -> list[str]:
    """The encoder and the connector are small, and may be trained in full, so only the rest is rounded."""
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module is head]
    return names + _covering(model, modules_of(model, "encoder", "connector"), strict=False)


def _covering(model: PreTrainedModel, wanted: dict[str, nn.Module], strict: bool) -> list[str]:
    inside, names = set(wanted.values()), list[str]()
    for name, module in wanted.items():
        if any(name.startswith(f"{above}.") for above in names):
            continue
        if inside.issuperset(module.modules()) and not isinstance(module, _CONTAINERS):
            names += [name] * any(True for _ in module.parameters())
        elif strict and (own := next(module.named_parameters(name, recurse=False), None)):
            raise InputError(
                f"vision.train: an adapter cannot hold {own[0]}, so that part cannot be trained in full "
                "beside LoRA. Set it to lora, or set lora: null."
            )
    return names
