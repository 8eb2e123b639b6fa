"""Finds and removes the caches and checkpoints that runs no longer need.

Rows passed in Python and the page's uploads always stay: a run that was moved elsewhere may refer to them.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from orchestrator.dataprep.cache import SHARDS
from orchestrator.driver.publish import weights_name
from orchestrator.filenames import IDENTITY
from orchestrator.run_folder.folder import find_run, folder_at, read_result, read_spec
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.lock import LOCK_FILES, is_locked, try_lock
from orchestrator.run_folder.s3_lease import fenced
from orchestrator.run_folder.trained_rows import keep_trained_rows
from orchestrator.sweep.retention import needed_steps
from workers.contract.checkpoint import Checkpoints
from workers.errors import InputError
from workers.spec import Spec
from workers.storage import PARTIAL, Folder, is_folder

_PREPARED = "prepared data"


@dataclass(frozen=True)
class Removable:
    path: str
    kind: str
    bytes: int


@dataclass(frozen=True)
class Cleanup:
    """The runs to clean, and whether their output folder's shards are meant too."""

    output: Folder
    runs: list[Folder]
    with_shards: bool

    @classmethod
    def of(cls, place: str | os.PathLike[str]) -> "Cleanup":
        """`place` is a run, by its folder or name, or a folder of runs."""
        folder = folder_at(place)
        if is_folder(folder.path) and not _is_run(folder):
            return cls.of_output(folder)
        run = find_run(place)
        return cls(run.parent, [run], with_shards=False)

    @classmethod
    def of_output(cls, output: Folder) -> "Cleanup":
        return cls(output, _runs_in(output), with_shards=True)

    def live_runs(self) -> list[Folder]:
        return [run for run in self.runs if is_locked(run)]

    def removable(self) -> list[Removable]:
        live = self.live_runs()
        return self._removable([run for run in self.runs if run not in live])

    def remove(self, confirmed: list[Removable]) -> list[Removable]:
        """Looks again with the runs locked, since one may have started while the user read the list."""
        with ExitStack() as locks:
            idle = [run for run in self.runs if locks.enter_context(try_lock(fenced(run, visitor=True)))]
            found = [item for item in self._removable(idle) if item in confirmed]
            if any(item.kind == _PREPARED for item in found):
                for run in idle:
                    keep_trained_rows(run)
            for item in found:
                Folder(item.path).delete()
        return found

    def _removable(self, idle: list[Folder]) -> list[Removable]:
        everyone = _runs_in(self.output)
        specs = [_spec_of(run) for run in everyone if run.has(IDENTITY)]
        found = [item for run in idle for item in _unneeded(run)]
        # A live run may be writing or reading any of the shards, and has not always said which.
        if self.with_shards and set(everyone) <= set(idle):
            results = filter(None, map(read_result, everyone))
            needed = {result.data.fingerprint for result in results if result.status != "finished"}
            shards = self.output / SHARDS
            found += [(folder, _PREPARED) for folder in _folders_in(shards) if folder.name not in needed]
        starts = [f"{_real(path)}/" for spec in specs for path in spec.model_files.values()]
        return [
            Removable(folder.path, kind, sum(entry.size or 0 for entry in folder.entries(recursive=True)))
            for folder, kind in found
            if not any(start.startswith(f"{_real(folder.path)}/") for start in starts)
        ]


def _unneeded(run: Folder) -> Iterator[tuple[Folder, str]]:
    if not (run.has(IDENTITY) and (result := read_result(run))):
        return
    spec, is_over = read_spec(run), result.status == "finished" and not result.out_of_time
    if is_over and is_folder((run / "reference").path):
        yield run / "reference", "reference logprobs"
    places, plan = [run], result.data.plan(spec)
    for trial in Journal(run).trials.values():
        folder = run / "trials" / trial.id
        checkpoints = Checkpoints(folder)
        needed = needed_steps(plan, trial, checkpoints, is_over)
        if not (folder / weights_name(spec)).names():  # so a checkpoint has the only copy
            needed.add(trial.kept_step(spec) or 0)
        yield from (
            (checkpoints.at(step), "checkpoint") for step in checkpoints.steps() if step not in needed
        )
        places += [folder, checkpoints.at(0).parent]
    for place in places:
        yield from (
            (left, "unfinished write") for left in _folders_in(place) if left.name.startswith(PARTIAL)
        )


def _spec_of(run: Folder) -> Spec:
    try:
        return read_spec(run)
    except (KeyError, TypeError, ValueError):
        cause = f"{run.file(IDENTITY)} is not that of a run, so what its folder needs is unknown"
        raise InputError(f"{cause}. Move the folder out of {run.parent.path}.") from None


def _real(path: str) -> str:
    return path.rstrip("/") if Folder(path).is_remote else os.path.realpath(path)


def _folders_in(folder: Folder) -> list[Folder]:
    return [folder / name for name in sorted(e.base_name for e in folder.entries() if not e.is_file)]


def _runs_in(output: Folder) -> list[Folder]:
    return list(filter(_is_run, _folders_in(output)))


def _is_run(folder: Folder) -> bool:
    """One that is only starting counts too."""
    try:
        return any(map(folder.has, [IDENTITY, *LOCK_FILES]))
    except OSError:  # such as someone else's folder
        return False
