"""The dotted keys that a spec has."""

from collections.abc import Iterator
from functools import cache
from typing import get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from workers.errors import nearest
from workers.sections import Entry
from workers.sections.eval_sets import SETS, EvalSet
from workers.spec import Spec

# These decide when things are saved and measured, not what is learned.
_NOT_SEARCHABLE = {"train.checkpoint_every", "train.keep_checkpoints", "train.eval_every", "train.select"}
_NOT_SEARCHABLE |= {"objective.rewards"}  # trials could not be compared
# What other trainers call our keys.
_SYNONYMS = {
    "learning_rate": "train.lr",
    "num_epochs": "train.epochs",
    "num_train_epochs": "train.epochs",
    "max_grad_norm": "train.clip",
    "rank": "lora.r",
    "lora_r": "lora.r",
    "target_modules": "lora.targets",
    "base_model": "model.name",
    "label_smoothing_factor": "objective.label_smoothing",
    "reward_funcs": "objective.rewards",
    "max_completion_length": "objective.generation.max_new_tokens",
}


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
    """Points from an unknown key to the same key in another section, or else to a near one."""
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"Name a key inside it, such as {inside[0]}."
    section, _, leaf = key.rpartition(".")
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    matches = [name for name in known if name.rpartition(".")[2] == leaf]
    if not matches and (sibling := nearest(leaf, siblings) or _SYNONYMS.get(leaf)):
        matches = [name for name in known if name in (sibling, f"{section}.{sibling}")]
    if not matches and (near := nearest(leaf, (name.rpartition(".")[2] for name in known))):
        matches = [name for name in known if name.rpartition(".")[2] == near]
    if matches:
        return f"Did you mean {' or '.join(matches)}?"
    return f"Use one of: {', '.join(siblings or known)}."
