"""Finds the experts of a mixture-of-experts model, and their routers, by the shapes of its modules."""

import re
from dataclasses import dataclass

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.compat.deepspeed import full_shape


@dataclass(frozen=True)
class Mixture:
    """One set of experts, with the router that chooses among them. Names are full ones."""

    block: str  # the module that holds both
    stacks: dict[str, nn.Parameter]  # each has one matrix of every expert, in either orientation
    layers: dict[str, nn.Linear]  # of experts that are a list of modules
    routers: list[str]  # with any scalar gate of a shared expert

    @property
    def names(self) -> list[str]:
        return [*self.stacks, *self.layers]

    def local(self, name: str) -> str:
        """The name within the block, which is the same in every layer of the model."""
        return name.removeprefix(f"{self.block}.")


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
    children = {f"{name}.{leaf}": _unwrapped(child) for leaf, child in block.named_children()}
    counts = {path: count for path, child in children.items() if (count := _expert_count(child))}
    if not counts:
        return None
    stacks = {f"{path}.{leaf}": stack for path in counts for leaf, stack in _stacks(children[path]).items()}
    others = {path: child for path, child in children.items() if path not in counts}
    scoring = [path for path, child in others.items() if _output_size(child) in counts.values()]
    # Names decide only where sizes do not, as for a router of several layers or with extra outputs.
    routers = scoring if len(scoring) == 1 else _named_as_routers(scoring or list(others if stacks else []))
    if not (routers := routers or scoring):
        return None
    gates = [path for path, child in others.items() if _output_size(child) == 1]
    inside = (pair for path in counts for pair in children[path].named_modules(prefix=path))
    layers = {
        path.removesuffix(".base_layer"): module
        for path, module in inside
        if isinstance(module, nn.Linear) and ".lora_" not in path
    }
    return Mixture(name, stacks, layers, routers + gates)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module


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
    """The module's own 3-D parameters, or those of its children if it has no layer or router among them."""
    if own := _own_stacks(module, ""):
        return own
    children = {leaf: _unwrapped(child) for leaf, child in module.named_children()}
    found = [
        _own_stacks(child, leaf)
        for leaf, child in children.items()
        if any(map(_is_matrix, child.parameters()))
    ]
    return {name: stack for stacks in found for name, stack in stacks.items()} if all(found) else {}


def _own_stacks(module: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
        return {}
    matrices = {name: p for name, p in module.named_parameters(prefix, recurse=False) if _is_matrix(p)}
    shapes = [full_shape(matrix) for matrix in matrices.values()]
    if stacks := {name: matrix for name, matrix in matrices.items() if len(full_shape(matrix)) == 3}:
        return stacks
    # Or each projection has all its experts' rows one below the other, as in DBRX.
    return matrices if len(shapes) > 1 and len(set(shapes)) == 1 and shapes[0][0] > shapes[0][1] else {}


def _is_matrix(parameter: nn.Parameter) -> bool:
    return len(shape := full_shape(parameter)) in (2, 3) and min(shape) > 1


def _named_as_routers(names: list[str]) -> list[str]:
    for pattern in ("rout", "gat(e|ing)$"):
        if found := [name for name in names if re.search(pattern, name.rpartition(".")[2])]:
            return found
    return []


def _output_size(module: nn.Module) -> int | None:
    """The number of outputs of a module that has a single matrix."""
    sizes = []
    for part in module.modules():
        if isinstance(part, nn.Linear):  # whose weight may be packed
            sizes.append(part.out_features)
        elif not isinstance(part, nn.Embedding):
            shapes = map(full_shape, part.parameters(recurse=False))
            sizes += [shape[0] for shape in shapes if len(shape) == 2 and shape[1] > 1]
    return sizes[0] if len(sizes) == 1 else None
