"""Finds the linear layers whose weights are used without calling them, which bypasses LoRA."""

import dis
import inspect
from functools import cache

from torch import nn

_METADATA = ("dtype", "device", "shape")


def is_read_directly(model: nn.Module, name: str) -> bool:
    """Tells whether the layer's parent takes its weight, always or in a state-space kernel.

    This reads the parent's code. A trial run would miss the branch that only a GPU's fused kernel takes.
    """
    parent, _, leaf = name.rpartition(".")
    holder = model.get_submodule(parent)
    read, called = _uses(type(holder))  # type: ignore[arg-type]
    return leaf in read and (leaf not in called or hasattr(holder, "A_log"))


@cache
def _uses(module_class: type[nn.Module]) -> tuple[set[str], set[str]]:
    """The attributes whose `.weight` is taken by `forward` and its methods, and those used as a whole."""
    read, whole = set[str](), set[str]()
    methods, seen = ["forward"], set[str]()
    while methods:
        seen.add(method := methods.pop())
        function = inspect.getattr_static(module_class, method, None)
        if not inspect.isfunction(function):
            continue
        steps = dis.get_instructions(inspect.unwrap(function))
        names = [
            step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            for step in steps
            if step.opname != "EXTENDED_ARG"
        ]
        for name, second, third in zip(names, names[1:], [*names[2:], None], strict=False):
            if name and second == "weight" and third not in _METADATA:
                read.add(name)
            elif name and second not in ("weight", "bias"):
                whole.add(name)
        methods += whole - seen - set(methods)
    return read, whole
