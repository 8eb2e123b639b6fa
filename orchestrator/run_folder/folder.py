"""The run folder: finding the one that a spec belongs to, and opening it later."""

import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.dataprep.commits import with_commits
from orchestrator.dataprep.eval_sets import SetSources
from orchestrator.filenames import IDENTITY, LOG, RESULT, SPEC, is_folder_of
from orchestrator.run_folder import migrations
from orchestrator.run_folder.fingerprint import (
    LABELS,
    content_digests,
    differences,
    rank_differences,
    with_search_of,
    with_stored_defaults,
)
from orchestrator.run_folder.free_keys import idle_keys
from orchestrator.run_folder.lock import CANCEL, LOCK_FILES, peek_lock
from orchestrator.run_folder.result import RESULT_FORMAT, RunResult, run_from_dict
from orchestrator.specs import default_output
from orchestrator.specs.yaml_file import yaml_text
from workers.data.sources import Commits, Source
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
    commits: Commits = field(default_factory=dict)  # of its Hub data sets, tokenizer and encoder; likewise
    first_format: int = FORMAT  # that of the release that began it
    template_date: str | None = None  # that its chat template takes for today, if it asks

    def pinned(self, spec: Spec) -> Spec:
        """Holds the spec to the Hub commits and the date that the run began on."""
        return with_commits(self.dated(spec), self.commits).with_params({"model.revision": self.commit})

    def dated(self, spec: Spec) -> Spec:
        if spec.model.template_date or not self.template_date:
            return spec
        return spec.with_params({"model.template_date": self.template_date})


def _read_run(folder: Folder) -> dict[str, Any]:
    return migrations.run_file(folder.read_json(IDENTITY, FORMAT))


def read_spec(folder: Folder) -> Spec:
    """Reads the spec in run.json, with `output` where the folder is now. Users may edit spec.yaml."""
    return Spec.model_validate(_read_run(folder)["spec"] | {"output": folder.parent.path})


def read_identity(folder: Folder) -> Identity | None:
    if not folder.has(IDENTITY):
        return None
    stored = _read_run(folder)
    return Identity(**{each.name: stored[each.name] for each in fields(Identity) if each.name in stored})


def spec_text(spec: Spec) -> str:
    return yaml_text(spec.model_dump())


def write_spec(folder: Folder, identity: Identity, spec: Spec) -> None:
    folder.write_json(IDENTITY, {"format": FORMAT, **vars(identity), "spec": spec.model_dump(mode="json")})
    folder.write(SPEC, spec_text(spec).encode())


def start_run(
    folder: Folder,
    spec: Spec,
    commit: str | None,
    contents: dict[str, str],
    commits: Commits | None = None,
    template_date: str | None = None,
) -> Identity:
    """Binds the folder to this spec. A run that has started already keeps its identity."""
    identity = read_identity(folder) or Identity(uuid.uuid4().hex, commit, contents, spec.defaults)
    identity = replace(identity, commits=(commits or {}) | identity.commits)
    identity = replace(identity, template_date=identity.template_date or template_date)
    write_spec(folder, identity, spec)
    return identity


@dataclass(frozen=True)
class StoredRun:
    """A stored run beside a spec that has its name."""

    folder: Folder
    identity: Identity
    stored: Spec
    spec: Spec  # the other, with the defaults that the run began with

    def differences(self, contents: dict[str, str]) -> list[str]:
        """Lists the reasons why the spec, with files of these contents, is not this run."""
        began, result = self.identity, read_result(self.folder)
        old = with_search_of(self.stored, began.defaults, self.spec)
        idle = idle_keys(old, began.defaults, result.data if result else None, self.spec)
        if began.first_format == 1:  # which read no card's labels
            contents = {key: value for key, value in contents.items() if not key.endswith(LABELS)}
        old, new = (self._on_its_commits(spec) for spec in (old, self.spec))
        found = differences(old, began.contents, new, contents, idle)
        return found or rank_differences(began.defaults, self.spec)

    def _on_its_commits(self, spec: Spec) -> Spec:
        """Spells out the commits and the date, so that naming those that the run has anyway is no change."""
        spec, commit = with_commits(self.identity.dated(spec), self.identity.commits), self.identity.commit
        began_with = self.identity.defaults.get("model.revision", self.stored.model.revision)
        is_as_begun = spec.model.revision in (began_with, self.stored.model.revision)
        return spec.with_params({"model.revision": commit}) if commit and is_as_begun else spec

    def note(self, given: Spec) -> str | None:
        """Says in what the run departs from the spec as it was given."""
        notes = []
        if differences(self.spec, {}, given, {}):
            notes.append("keeps the defaults that it began with. For today's, choose another name.")
        if given.data.encoding and not self.stored.data.encoding:
            notes.append("began without data.encoding, and keeps the text that it read then.")
        return " ".join(f"{self.folder.path} {note}" for note in notes) or None


def choose_folder(spec: Spec, contents: dict[str, str]) -> tuple[Folder, Spec, str | None]:
    """Returns the folder of this spec's run, the spec with that run's defaults, and a note on either."""
    closest, changes = _closest_run(spec, contents)
    if closest and not changes:
        return closest.folder, closest.spec, closest.note(spec)
    output = Folder(spec.output)
    candidates = (output / (spec.name if number == 1 else f"{spec.name}-{number}") for number in count(1))
    free = next(folder for folder in candidates if _is_free(folder))
    if closest is None:
        return free, spec, None
    change = f"{closest.folder.path} is a different run: {'; '.join(changes)}"
    if closest.identity.first_format < FORMAT and "the contents of data" in change:
        change += " (or this release reads other files of a folder, a glob or a Hub data set)"
    if spec.on_change == "error":
        raise InputError(f"{change}. Undo that, choose another name, or set on_change: new.")
    return free, spec, f"{change}. Starting {free.name}."


def as_it_would_resume(
    spec: Spec, sources: list[Source], sets: SetSources | None = None
) -> tuple[Spec, str | None]:
    """Returns the spec with the defaults of its run on this machine, if any, and a note if those differ."""
    if is_remote(spec.output) or not _folders_named_for(spec):
        return spec, None  # which spares reading a model's weights for their digest
    closest, changes = _closest_run(spec, content_digests(spec, sources, sets))
    return (
        (closest.identity.dated(closest.spec), closest.note(spec))
        if closest and not changes
        else (spec, None)
    )


def _folders_named_for(spec: Spec) -> list[Folder]:
    output = Folder(spec.output)
    names = (name for name in output.names() if is_folder_of(name, spec.name))
    return [output / name for name in sorted(names, key=lambda name: (len(name), name))]


def stored_runs(spec: Spec) -> Iterator[StoredRun]:
    """Yields the runs that have the spec's name, oldest first."""
    for folder in _folders_named_for(spec):
        if identity := read_identity(folder):
            stored = read_spec(folder)
            if spec.name in (stored.name, folder.name):  # and not another job, whose name ends in a number
                yield StoredRun(folder, identity, stored, with_stored_defaults(spec, identity.defaults))


def _closest_run(spec: Spec, contents: dict[str, str]) -> tuple[StoredRun | None, list[str]]:
    """Finds the spec's own run, or else the latest of those that differ least, with its differences."""
    closest, fewest = None, list[str]()
    for run in stored_runs(spec):
        if not (found := run.differences(contents)):
            return run, []
        if run.stored.name == spec.name and (closest is None or len(found) <= len(fewest)):
            closest, fewest = run, found
    return closest, fewest


def _is_free(folder: Folder) -> bool:
    """Whether the folder is missing, empty, or has only what a start that never trained leaves."""
    if info(folder.path).is_file:
        return False
    names = set(folder.names())
    return names <= ({LOG, CANCEL, *LOCK_FILES} if names & LOCK_FILES else set())


def read_result(folder: Folder) -> RunResult | None:
    def has_adapter() -> bool:
        return folder.has(IDENTITY) and bool(_read_run(folder)["spec"]["model"]["adapter"])

    if not folder.has(RESULT):
        return None
    content = migrations.result_file(folder.read_json(RESULT, RESULT_FORMAT), has_adapter)
    return run_from_dict(content, folder.path)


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
