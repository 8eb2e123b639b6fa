"""The run folder: finding the one that a spec belongs to, and opening it later."""

import os
import uuid
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.filenames import IDENTITY, LOG, RESULT, SPEC, is_folder_of
from orchestrator.run_folder import migrations
from orchestrator.run_folder.fingerprint import (
    content_digests,
    differences,
    rank_differences,
    with_search_of,
    with_stored_defaults,
)
from orchestrator.run_folder.lock import CANCEL, LOCK_FILES, peek_lock
from orchestrator.run_folder.result import RESULT_FORMAT, RunResult, run_from_dict
from orchestrator.specs import default_output
from orchestrator.specs.yaml_file import yaml_text
from workers.data.sources import Source
from workers.errors import InputError, nearest
from workers.sections import Params
from workers.spec import Spec
from workers.storage import Folder, info, is_folder, is_remote

FORMAT = 2  # of run.json


@dataclass(frozen=True)
class Identity:
    """What run.json holds beside the spec."""

    id: str
    commit: str | None  # of a Hub model; a resumed run stays on it
    contents: dict[str, str]
    defaults: Params  # the keys that the spec left out when the run began, with the values that they got


def _read_run(folder: Folder) -> dict[str, Any]:
    return migrations.run_file(folder.read_json(IDENTITY, FORMAT))


def read_spec(folder: Folder) -> Spec:
    """Reads the spec in run.json, with `output` where the folder is now. Users may edit spec.yaml."""
    return Spec.model_validate(_read_run(folder)["spec"] | {"output": folder.parent.path})


def read_identity(folder: Folder) -> Identity | None:
    if not folder.has(IDENTITY):
        return None
    stored = _read_run(folder)
    return Identity(stored["id"], stored["commit"], stored["contents"], stored["defaults"])


def spec_text(spec: Spec) -> str:
    return yaml_text(spec.model_dump())


def write_spec(folder: Folder, identity: Identity, spec: Spec) -> None:
    folder.write_json(IDENTITY, {"format": FORMAT, **vars(identity), "spec": spec.model_dump(mode="json")})
    folder.write(SPEC, spec_text(spec).encode())


def start_run(folder: Folder, spec: Spec, commit: str | None, contents: dict[str, str]) -> Identity:
    """Binds the folder to this spec. A run that has started already keeps its identity."""
    identity = read_identity(folder) or Identity(uuid.uuid4().hex, commit, contents, spec.defaults)
    write_spec(folder, identity, spec)
    return identity


@dataclass(frozen=True)
class _Comparison:
    """A stored run beside a spec that has its name."""

    folder: Folder
    spec: Spec  # with the defaults that the run began with
    differences: list[str]
    note: str | None  # if those defaults are not today's


def choose_folder(spec: Spec, contents: dict[str, str]) -> tuple[Folder, Spec, str | None]:
    """Returns the folder of this spec's run, the spec with that run's defaults, and a note on either."""
    closest = _closest_run(spec, contents)
    if closest and not closest.differences:
        return closest.folder, closest.spec, closest.note
    output = Folder(spec.output)
    candidates = (output / (spec.name if number == 1 else f"{spec.name}-{number}") for number in count(1))
    free = next(folder for folder in candidates if _is_free(folder))
    if closest is None:
        return free, spec, None
    change = f"{closest.folder.path} is a different run: {'; '.join(closest.differences)}"
    if spec.on_change == "error":
        raise InputError(f"{change}. Undo that, choose another name, or set on_change: new.")
    return free, spec, f"{change}. Starting {free.name}."


def as_it_would_resume(spec: Spec, sources: list[Source]) -> tuple[Spec, str | None]:
    """Returns the spec with the defaults of its run on this machine, if any, and a note if those differ."""
    if is_remote(spec.output) or not _folders_named_for(spec):
        return spec, None  # which spares reading a model's weights for their digest
    closest = _closest_run(spec, content_digests(spec, sources))
    return (closest.spec, closest.note) if closest and not closest.differences else (spec, None)


def _folders_named_for(spec: Spec) -> list[Folder]:
    output = Folder(spec.output)
    names = (name for name in output.names() if is_folder_of(name, spec.name))
    return [output / name for name in sorted(names, key=lambda name: (len(name), name))]


def _closest_run(spec: Spec, contents: dict[str, str]) -> _Comparison | None:
    """Finds the spec's own run, or else the latest of those that differ from it least."""
    closest = None
    for folder in _folders_named_for(spec):
        if not (identity := read_identity(folder)):
            continue
        stored = read_spec(folder)
        if spec.name not in (stored.name, folder.name):  # another job, whose own name ends in a number
            continue
        resumed = with_stored_defaults(spec, identity.defaults)
        stored = with_search_of(stored, identity.defaults, resumed)
        found = differences(stored, identity.contents, resumed, contents)
        if not (found := found or rank_differences(identity.defaults, resumed)):
            note = f"{folder.path} keeps the defaults that it began with. For today's, choose another name."
            is_outdated = differences(resumed, contents, spec, contents)
            return _Comparison(folder, resumed, [], note if is_outdated else None)
        if stored.name == spec.name and (closest is None or len(found) <= len(closest.differences)):
            closest = _Comparison(folder, resumed, found, None)
    return closest


def _is_free(folder: Folder) -> bool:
    """Whether the folder is missing, empty, or has only what a start that never trained leaves."""
    if info(folder.path).is_file:
        return False
    names = set(folder.names())
    return names <= ({LOG, CANCEL, *LOCK_FILES} if names & LOCK_FILES else set())


def read_result(folder: Folder) -> RunResult | None:
    return run_from_dict(folder.read_json(RESULT, RESULT_FORMAT), folder.path) if folder.has(RESULT) else None


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (which leaves ~name alone)


def folder_at(place: str | os.PathLike[str]) -> Folder:
    """Resolves a path or a URI, as a user gave it."""
    text = os.fspath(place)
    return Folder(text.rstrip("/") if is_remote(text) else os.path.normpath(expanded(text).absolute()))


def find_run(run: str | os.PathLike[str]) -> Folder:
    """Finds a run by its path or name. It has a result, or has been locked and has none yet."""
    candidates = [folder_at(run)]
    if not (candidates[0].is_remote or expanded(run).is_absolute()):
        candidates.append(folder_at(Folder(default_output()).file(os.fspath(run))))
    for folder in candidates:
        if is_folder(folder.path) and {RESULT, *LOCK_FILES} & set(folder.names()):
            return folder
    raise _no_run(run)


def _no_run(run: str | os.PathLike[str]) -> InputError:
    given = folder_at(run)
    others = run_folders(given.parent if given.is_remote else Folder(default_output()))
    match = nearest(given.name, (folder.name for folder in others))
    fix = f"Did you mean {match}?" if match else "Name a folder that `orchestrator run` wrote."
    return InputError(f"{run} is not a run: it has no {RESULT}. {fix}")


def open_result(run: str | os.PathLike[str]) -> RunResult:
    """Reads a run's result, finished or not. `run` is its folder, or its name in the default output."""
    folder = find_run(run)
    with peek_lock(folder) as locked:
        if not (result := read_result(folder)):
            raise _no_run(run)
    return replace(result, status="interrupted") if result.status == "running" and not locked else result


def run_folders(output: Folder) -> list[Folder]:
    entries = output.entries() if is_folder(output.path) else []
    inside = [output / entry.base_name for entry in entries if not entry.is_file]
    return sorted((folder for folder in inside if is_run(folder)), key=lambda folder: folder.name)


def is_run(folder: Folder) -> bool:
    try:
        return folder.has(RESULT)
    except OSError:  # such as someone else's folder
        return False
