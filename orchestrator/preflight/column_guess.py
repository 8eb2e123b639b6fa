"""Chooses the task and the columns for `init`, where the data's own names do not settle them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.dataprep.image_detection import first_rows, takes_images
from orchestrator.specs import load_spec
from workers.data.formats.column_names import OPTIONAL_NAMES, has_pairs
from workers.data.formats.columns import UnknownColumns
from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.data.formats.left_out import left_out, left_out_error
from workers.data.formats.meanings import IMAGE, RECORDING, REPLY, Meaning
from workers.data.sources import Source, find_sources
from workers.sections import Data
from workers.spec import Spec
from workers.tasks.dpo import DPO

_FILES = 20  # whose first rows are looked at


class Setting(NamedTuple):
    value: Any
    comment: str
    is_new: bool = False  # so it is also printed


def guess_mapping(spec: Spec, may_change_model: bool) -> tuple[Spec, list[Source], dict[str, Setting]]:
    """Opens the data, with the task or the columns that its names call for if the defaults do not fit."""
    try:
        sources = find_sources(spec.data, spec.dataset_type)
        names, unknown = [name for source in sources for name in source.unused], None
    except UnknownColumns as error:
        names, unknown = error.names, error
    if not spec.dataset_type.takes_pairs and has_pairs(names):
        spec, sources, found = guess_mapping(load_spec(spec, {"task": DPO.name}), may_change_model)
        task = Setting(DPO.name, "the rows are pairs of a better and a worse answer", is_new=True)
        return spec, sources, {"task": task} | found
    if not unknown:
        return spec, sources, {}
    columns = unknown.guess
    if unknown.vision_guess and (may_change_model or takes_images(spec)):
        columns = unknown.vision_guess
    elif unknown.vision_guess and unknown.vision_guess["image"] in columns.values():
        raise unknown  # a text model would be trained on the images' paths
    if unknown.is_hopeless:
        raise unknown
    why = f"a guess, from the columns {', '.join(names)}"
    guess = Setting(columns, f"{why}. {unknown.doubt}" if unknown.doubt else why, is_new=True)
    spec = spec.with_params({"data.columns": columns})
    return spec, find_sources(spec.data, spec.dataset_type), {"data.columns": guess}


def guess_other_columns(spec: Spec, sources: list[Source]) -> tuple[Spec, list[Source], dict[str, Setting]]:
    """Gives each well-known column that would be left out a role, or else lists it as ignored."""
    settings: dict[str, Setting] = {}
    reasons: dict[str, dict[str, str]] = {}
    while found := next(_unread(sources, has_vision=bool(spec.vision)), None):
        source, name, meaning = found
        changes = _changes_for(spec.data, source, name, meaning)
        for key, value in changes.items():
            reasons.setdefault(key, {})[name] = f"{name} seems to hold {meaning.holds}"
            settings[key] = Setting(
                value, f"a guess, since {' and '.join(reasons[key].values())}", is_new=True
            )
        spec = spec.with_params(changes)
        sources = find_sources(spec.data, spec.dataset_type)
    return spec, sources, settings


def with_other_roles(data: Data, dataset_type: DatasetType = SUPERVISED) -> dict[str, str]:
    """Returns `data.columns`, with each well-known column that one of its free roles can read."""
    source = find_sources(data, dataset_type)[0]
    added: dict[str, str] = {}
    for _, name, meaning in _unread([source], has_vision=True):
        if _is_free(source, meaning):
            added.setdefault(str(meaning.role), name)
    return (data.columns.named if data.columns else {}) | added


def _unread(sources: list[Source], has_vision: bool) -> Iterator[tuple[Source, str, Meaning]]:
    for source in sources[:_FILES]:
        for row in first_rows(source) if source.unused else ():
            for name, meaning in left_out(row, source.columns, source.formats, source.config):
                if not (has_vision and meaning is IMAGE):
                    yield source, name, meaning


def _is_free(source: Source, meaning: Meaning) -> bool:
    """Tells whether the role fits the file's shape, and no column of the file has it yet."""
    roles = source.columns.named
    if not meaning.role or source.config.dataset_type.misfit({*roles, *source.formats, meaning.role}):
        return False
    return roles.get(meaning.role) not in source.config.first_names


def _changes_for(data: Data, source: Source, name: str, meaning: Meaning) -> dict[str, Any]:
    named, found = data.columns.named if data.columns else {}, source.columns
    if meaning is RECORDING or (meaning is IMAGE and not source.config.lists_columns):
        raise left_out_error(source.path, name, meaning, found, source.config)
    if _is_free(source, meaning) and meaning.role not in named:
        return {"data.columns": named | {str(meaning.role): name}}
    if meaning is REPLY:
        optional = {role: column for role, column in named.items() if role in OPTIONAL_NAMES}
        return {"data.columns": {"prompt": found.messages, "completion": name} | optional}
    if meaning.role == "input" and not found.messages and (found.prompt or data.format):
        start = data.format.prompt if data.format else f"{{{found.prompt}}}\n\n{{{found.input}}}"
        others = {role: column for role, column in named.items() if role not in ("prompt", "input")}
        return {"data.format": {"prompt": f"{start}\n\n{{{name}}}"}, "data.columns": others or None}
    return {"data.ignore_columns": [*data.ignore_columns, name]}
