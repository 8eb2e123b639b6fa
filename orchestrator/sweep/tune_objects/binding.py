"""What a searcher or a scheduler has been told so far.

It is kept on the object, as plain data, since a notebook may pass the same one again after an interrupt.
"""

from dataclasses import dataclass, field
from typing import Any

from workers.sections import Params

_ATTRIBUTE = "_orchestrator_binding"


@dataclass
class Binding:
    properties: Any  # the space, metric and mode that it was set up with
    has_our_space: bool = False
    run: str | None = None  # the id of the run whose trials it knows
    changes: int = 0  # how many of the journal's it has been told of
    # The rest is a searcher's.
    used_ids: set[str] = field(default_factory=set)
    ids: dict[str, list[str]] = field(default_factory=dict)  # its own for each open trial, by ours
    pending: tuple[str, Params] | None = None  # a suggestion that is no trial yet, with its id


def binding_of(tune_object: Any) -> Binding | None:
    return getattr(tune_object, _ATTRIBUTE, None)


def bind(tune_object: Any, binding: Binding) -> None:
    setattr(tune_object, _ATTRIBUTE, binding)


def innermost(tune_object: Any) -> Any:
    """Looks through wrappers such as `ConcurrencyLimiter`."""
    return innermost(tune_object.searcher) if hasattr(tune_object, "searcher") else tune_object


def class_name(tune_object: Any) -> str:
    return type(innermost(tune_object)).__name__
