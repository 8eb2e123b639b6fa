"""Finds the modules whose weights are used without calling them, which bypasses LoRA."""

import dis
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

from torch import nn

_METADATA = ("dtype", "device", "shape")
_SETUP = re.compile(r"^_|init|reset|tie|resize|load")  # methods that no parent calls in a forward pass


@dataclass
class _Uses:
    """What a class's code does with its attributes."""

    whole: set[str] = field(default_factory=set)  # called, or passed on
    read: set[str] = field(default_factory=set)  # for their `.weight`
    read_in_training: set[str] = field(default_factory=set)  # by a method that branches on `self.training`
    chains: set[tuple[str, str]] = field(default_factory=set)  # an attribute, and then one of its own


def is_read_directly(model: nn.Module, name: str) -> bool:
    """Tells whether the layer's parent takes its weight: always, in training, or in a state-space kernel.

    This reads the parent's code. A trial run would miss the branch that only a GPU's fused kernel takes.
    """
    parent, _, leaf = name.rpartition(".")
    holder = model.get_submodule(parent)
    uses = _uses(type(holder))  # type: ignore[arg-type]
    is_bypassed = leaf not in uses.whole or leaf in uses.read_in_training or hasattr(holder, "A_log")
    return leaf in uses.read and is_bypassed


def is_stack_read_directly(model: nn.Module, name: str) -> bool:
    """Tells whether a stack of experts is taken from outside its module, as in DBRX. PEFT would hide it."""
    *parent, holder, leaf = name.split(".")
    return (holder, leaf) in _uses(type(model.get_submodule(".".join(parent)))).chains  # type: ignore[arg-type]


@cache
def _uses(module_class: type[nn.Module]) -> _Uses:
    """Follows `forward` and the class's other public methods into those that they call."""
    uses, seen = _Uses(), set[str]()
    entries = {"forward", *(name for name in vars(module_class) if not _SETUP.search(name))}
    while methods := (entries | uses.whole) - seen:
        seen |= methods
        for method in methods:
            if inspect.isfunction(function := inspect.getattr_static(module_class, method, None)):
                _add_uses(inspect.unwrap(function), uses)
    return uses


def _add_uses(function: Callable[..., Any], uses: _Uses) -> None:
    steps = [
        step for step in dis.get_instructions(function) if step.opname not in ("EXTENDED_ARG", "TO_BOOL")
    ]
    names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
    read = set()
    for name, second, third in zip(names, names[1:], [*names[2:], None], strict=False):
        if name and second == "weight" and third not in _METADATA:
            read.add(name)
        elif name and second not in ("weight", "bias"):
            uses.whole.add(name)
    uses.read |= read
    uses.chains |= {(name, second) for name, second in pairwise(names) if name and second}
    if any(step.argval == "training" and "JUMP_" in after.opname for step, after in pairwise(steps)):
        uses.read_in_training |= read
