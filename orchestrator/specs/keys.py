"""The dotted keys that a spec has."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from typing import get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from orchestrator.specs.peers import options_by_name, options_for
from orchestrator.specs.peers.option import Carried, Option, Unsupported
from workers.sections import Entry
from workers.sections.eval_sets import SETS, EvalSet
from workers.spec import Spec

# These decide when things are saved and measured, not what is learned.
_NOT_SEARCHABLE = {"train.checkpoint_every", "train.keep_checkpoints", "train.eval_every", "train.select"}
_NOT_SEARCHABLE |= {"objective.rewards"}  # trials could not be compared


def _walk(model: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        yield prefix + name, field
        listed = get_origin(field.annotation) is list  # no dotted key reaches into a list
        for option in () if listed else (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                yield from _walk(option, f"{prefix}{name}.")


@cache
def fields(entries: bool = False) -> dict[str, FieldInfo]:
    """All keys. With `entries`, also those inside the entries of data.train and data.eval."""
    in_entries = [*_walk(Entry, "data.train."), *_walk(Entry, "data.eval.")] if entries else []
    return dict([*_walk(Spec, ""), *in_entries])


def set_fields(key: str) -> dict[str, FieldInfo]:
    """The keys of the one of `eval.sets` that this key is in, if it is in one."""
    if not key.startswith(f"{SETS}."):
        return {}
    return dict(_walk(EvalSet, f"{SETS}.{key.split('.')[2]}."))


@cache
def leaves() -> list[str]:
    """The keys that are not sections."""
    return [key for key in fields() if not any(other.startswith(f"{key}.") for other in fields())]


def searchable() -> list[str]:
    keys = [key for key in leaves() if key.startswith(("lora.", "train.", "objective."))]
    return [key for key in keys if key not in _NOT_SEARCHABLE]


def holds_text(key: str) -> bool:
    """Whether a key takes text and nothing else."""
    known = set_fields(key) or fields()
    annotation = known[key].annotation if key in known else None
    options = [option for option in get_args(annotation) or [annotation] if option is not type(None)]
    is_single = len(options) == 1 and get_origin(annotation) is not list
    return is_single and (get_args(options[0]) or options)[0] is str


def suggestion(key: str, known: list[str]) -> str:
    """Points from another tool's key to its counterpart, and from any other to the key that is meant."""
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"Name a key inside it, such as {inside[0]}."
    section, _, leaf = key.rpartition(".")
    siblings = [_leaf(name) for name in known if name.rpartition(".")[0] == section]
    matches = [name for name in known if _leaf(name) == leaf]
    if options := _peer_options(section, leaf):
        ours = "" if isinstance(options[0], Unsupported) else options[0].ours
        if not matches or (isinstance(options[0], Carried) and ours not in matches and not section):
            return _counterpart(options[0]) + "".join(f" There is also {name}." for name in matches)
    if not matches:
        # Other tools' keys compete too, so that a typo of one is not taken for a typo of ours.
        near = _typo_of(leaf, siblings) or _typo_of(leaf, map(_leaf, known))
        closest = _typo_of(leaf, [near or "", *options_by_name()])
        if closest and closest != near and closest not in map(_leaf, known):
            return _counterpart(options_for(closest)[0])
        matches = [name for name in known if _leaf(name) == near]
        matches = [name for name in matches if name.rpartition(".")[0] == section] or matches
    if matches:
        return f"Did you mean {' or '.join(matches)}?"
    return f"Use one of: {', '.join(siblings or known)}."


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _typo_of(word: str, candidates: Iterable[str]) -> str | None:
    """Stricter than `nearest`, since long keys that share a word are alike enough for that."""
    return next(
        iter(get_close_matches(word, list(candidates), n=1, cutoff=0.6 if len(word) < 6 else 0.78)), None
    )


def _peer_options(section: str, leaf: str) -> list[Option]:
    """Under `data`, a name first means what it does in other tools' entries for a data set."""
    names = [f"datasets.{leaf}", f"dataset_info.{leaf}"]
    names.insert(len(names) if section.startswith("data") else 0, leaf)
    return next(filter(None, map(options_for, names)), [])


def _counterpart(option: Option) -> str:
    note = f" {option.note}.".replace("`", "") if option.note else ""
    if isinstance(option, Unsupported):
        return f"It has no counterpart, so remove it.{note}"
    if not option.ours:
        return f"It is not needed, so remove it.{note}"
    return f"Did you mean {option.ours}?{note}"
