"""Finds the experts of a mixture-of-experts model, and their routers, by the shapes of its modules."""

import re
from dataclasses import dataclass

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.compat.deepspeed import full_shape

_ROUTER = re.compile(r"rout|gat(e|ing)$", re.IGNORECASE)


@dataclass(frozen=True)
class Mixture:
    """One set of experts, with the router that chooses among them. Names are full ones."""

    block: str  # the module that holds both
    stacks: dict[str, nn.Parameter]  # each has one matrix of every expert, in either orientation
    layers: dict[str, nn.Linear]  # of experts that are a list of modules
    routers: list[str]  # with any scalar gate of a shared expert


def find_mixtures(model: nn.Module) -> list[Mixture]:
    found = (_mixture(name, block) for name, block in model.named_modules() if name)
    return [mixture for mixture in found if mixture]


def expert_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: stack for mixture in find_mixtures(model) for name, stack in mixture.stacks.items()}


def router_layers(model: nn.Module) -> set[str]:
    """Names the routers, and every module within them."""
    routers = (name for mixture in find_mixtures(model) for name in mixture.routers)
    return {
        name for router in routers for name, _ in model.get_submodule(router).named_modules(prefix=router)
    }


def _mixture(name: str, block: nn.Module) -> Mixture | None:
    children = {f"{name}.{leaf}": child for leaf, child in block.named_children()}
    counts = {path: count for path, child in children.items() if (count := _expert_count(child))}
    if not counts:
        return None
    others = {path: child for path, child in children.items() if path not in counts}
    routers = _routers(others, set(counts.values()))
    if not routers:
        return None
    gates = [
        path for path, child in others.items() if isinstance(child, nn.Linear) and child.out_features == 1
    ]
    stacks = {f"{path}.{leaf}": stack for path in counts for leaf, stack in _stacks(children[path]).items()}
    layers = {
        layer: module
        for path in counts
        for layer, module in children[path].named_modules(prefix=path)
        if isinstance(module, nn.Linear)
    }
    return Mixture(name, stacks, layers, routers + gates)


def _expert_count(module: nn.Module) -> int:
    """How many experts the module holds, if it has their form. Else 0."""
    if stacks := _stacks(module):
        return full_shape(next(iter(stacks.values())))[0]
    if not isinstance(module, nn.ModuleList | nn.ModuleDict) or len(module) < 2:
        return 0
    inside = list(module.modules())
    is_decoder = any(isinstance(part, GradientCheckpointingLayer) for part in inside)
    return len(module) if not is_decoder and any(isinstance(part, nn.Linear) for part in inside) else 0


def _stacks(module: nn.Module) -> dict[str, nn.Parameter]:
    """The 3-D parameters of the module, or of children that are nothing but such a parameter."""
    holders = {"": module} | {leaf: child for leaf, child in module.named_children() if _is_bare(child)}
    return {
        name: parameter
        for leaf, holder in holders.items()
        if not isinstance(holder, nn.Conv1d | nn.ConvTranspose1d) and (not leaf or _holds_only(module))
        for name, parameter in holder.named_parameters(leaf, recurse=False)
        if len(shape := full_shape(parameter)) == 3 and min(shape) > 1
    }


def _is_bare(module: nn.Module) -> bool:
    return not any(module.children())


def _holds_only(module: nn.Module) -> bool:
    """Whether the module has no matrix, and so no router, of its own."""
    return all(len(full_shape(parameter)) != 2 for parameter in module.parameters())


def _routers(modules: dict[str, nn.Module], counts: set[int]) -> list[str]:
    """Picks the modules that give a score for each expert. Names decide only where the sizes do not."""
    scoring = [name for name, module in modules.items() if counts & _output_sizes(module)]
    if len(scoring) == 1:
        return scoring
    for pattern in (re.compile("rout", re.IGNORECASE), _ROUTER):
        if named := [name for name in scoring or modules if pattern.search(name.rpartition(".")[2])]:
            return named
    return scoring


def _output_sizes(module: nn.Module) -> set[int]:
    sizes = set()
    for part in module.modules():
        if isinstance(part, nn.Linear):  # whose weight may be packed
            sizes.add(part.out_features)
        elif not isinstance(part, nn.Embedding):
            shapes = map(full_shape, part.parameters(recurse=False))
            sizes |= {shape[0] for shape in shapes if len(shape) == 2}
    return sizes
