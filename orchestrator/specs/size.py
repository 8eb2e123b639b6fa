"""Refuses a spec that is too large, before anything copies it. A few aliases can stand for gigabytes."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from ruamel.yaml import MappingNode, Node

from workers import limits
from workers.errors import InputError


def check_size(place: str, tree: Any) -> None:
    """Of YAML's nodes, or of Python's values."""
    waiting, values, characters = [(tree, 0)], 1, 0
    while waiting:
        value, depth = waiting.pop()
        if depth > limits.DEPTH:
            raise too_deep(place)
        if isinstance(value, Node):
            value = list(chain(*value.value)) if isinstance(value, MappingNode) else value.value
        inside = [*value, *value.values()] if isinstance(value, Mapping) else value
        characters += len(value) if isinstance(value, str) else 0
        values += len(inside) if isinstance(inside, list | tuple) else 0
        if values > limits.SPEC_VALUES or characters > limits.SPEC_BYTES:
            raise InputError(
                f"{place} has more than {limits.SPEC_VALUES:,} values or {limits.SPEC_BYTES:,} characters, "
                "with its aliases written out, which is the limit for a spec. Shorten it."
            )
        waiting += [(one, depth + 1) for one in inside] if isinstance(inside, list | tuple) else []


def too_deep(place: str) -> InputError:
    return InputError(
        f"{place} is nested more than {limits.DEPTH} levels deep, or contains itself. Flatten it."
    )
