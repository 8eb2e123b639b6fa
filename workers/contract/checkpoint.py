"""A trial's checkpoints. docs/run-folder.md has the format; it holds no pickle and no topology."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.contract.protocol import StepRecord
from workers.sections import LOSS
from workers.storage import Folder, file_digest, files_under

FORMAT = 1
WEIGHTS = "weights"
OPTIMIZER = "optimizer.safetensors"
SCORED_ROWS = "eval.parquet"
_HISTORY = "history.json"
_MANIFEST = "manifest.json"


def score_columns(columns: list[str], score: str) -> tuple[str, str | None]:
    """Names the columns of `SCORED_ROWS` whose totals divide to give a score. None is the row count."""
    if score != LOSS:
        return score, None
    return ("nll", "tokens") if "nll" in columns else ("loss", None)


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    history: list[StepRecord]  # a record per step so far
    loss_scale: float


class Checkpoints:
    def __init__(self, trial: Folder) -> None:
        self._folder = trial / "checkpoints"

    def at(self, step: int) -> Folder:
        return self._folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = self._folder.names()
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name)))

    @contextmanager
    def writing(self, history: list[StepRecord], kept_step: int | None, loss_scale: float) -> Iterator[Path]:
        """Yields a folder for the tensors. `kept_step` is the checkpoint with the trial's kept weights."""
        with self.at(len(history)).staged(_MANIFEST) as stage:
            yield stage
            (stage / _HISTORY).write_text(json.dumps(history))
            files = {file.relative_to(stage).as_posix(): file_digest(file) for file in files_under(stage)}
            manifest = {"format": FORMAT, "kept_step": kept_step, "loss_scale": loss_scale, "files": files}
            Folder(str(stage)).write_json(_MANIFEST, manifest)

    def newest(self, until: int, note: Callable[[str], None]) -> Checkpoint | None:
        """Finds the newest intact checkpoint up to step `until`, and notes why it skips any newer one."""
        for step in reversed([step for step in self.steps() if step <= until]):
            folder = self.at(step)
            if not (damage := self._damage(step)):
                manifest = folder.read_json(_MANIFEST, FORMAT)
                if manifest["kept_step"] not in (None, step):
                    damage = self._damage(manifest["kept_step"])
                if not damage:
                    return Checkpoint(folder, json.loads(folder.read(_HISTORY)), manifest["loss_scale"])
            note(f"The checkpoint at step {step} cannot be used: {damage}. Going back to before it.")
        return None

    def copy_from(self, other: "Checkpoints", until: int) -> list[StepRecord]:
        """Copies another trial's newest checkpoint up to step `until`, and returns its history, if any."""
        if not (newest := other.newest(until, lambda _: None)):
            return []
        step = len(newest.history)
        for needed in sorted({step, other._manifest(step)["kept_step"] or step}):
            with self.at(needed).staged(_MANIFEST) as stage:
                other.at(needed).copy_to(stage)
        return newest.history

    def prune(self, step: int, keep: int, also: int | None = None) -> None:
        """Keeps the newest checkpoints up to `step` and the one at `also`, with their kept weights."""
        saved = [earlier for earlier in self.steps() if earlier <= step]
        wanted = saved[-keep:] + ([also] if also in saved else [])
        pinned = {self._manifest(newest).get("kept_step") for newest in wanted}
        for old in set(self.steps()) - set(wanted) - pinned:
            self.at(old).delete()
        self._folder.delete_unfinished()

    def _manifest(self, step: int) -> dict[str, Any]:
        try:
            return self.at(step).read_json(_MANIFEST, FORMAT)
        except (OSError, ValueError):
            return {}

    def _damage(self, step: int) -> str | None:
        folder = self.at(step)
        if not (manifest := self._manifest(step)):
            return f"{folder.file(_MANIFEST)} is missing or cut off"
        for name, expected in manifest["files"].items():
            if not folder.has(name) or file_digest(folder.file(name)) != expected:
                return f"{folder.file(name)} is missing, cut off or changed"
        return None
