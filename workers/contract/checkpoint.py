"""A trial's checkpoints. docs/run-folder.md has the format; it holds no pickle and no topology."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.contract.protocol import StepRecord
from workers.sections import LOSS
from workers.storage import Folder, file_digest, files_under

FORMAT = 2
WEIGHTS = "weights"
OPTIMIZER = "optimizer.safetensors"
SCORED_ROWS = "eval.parquet"
EARLIER_MESSAGES = "earlier_messages"  # a column of `SCORED_ROWS`, where the rows differ in them
_HISTORY = "history.json"
_MANIFEST = "manifest.json"


def score_columns(columns: list[str], score: str) -> tuple[str, str | None]:
    """Names the columns of `SCORED_ROWS` whose totals divide to give a score. None is the row count."""
    if score != LOSS:
        return score, None
    return ("nll", "tokens") if "nll" in columns else ("loss", None)


def earlier_messages_column(texts: list[str]) -> dict[str, list[str]]:
    """Leaves out messages that all rows have, since those neither tell rows apart nor explain an answer."""
    return {EARLIER_MESSAGES: texts} if len(set(texts)) > 1 else {}


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    history: list[StepRecord]  # a record per step so far
    loss_scale: float  # 1 unless the trial goes on in fp16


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

    def add_scores(
        self, step: int, scores: StepRecord, rows: dict[str, bytes], kept_step: int | None, loss_scale: float
    ) -> None:
        """Adds the evaluation that followed a checkpoint. It counts once the manifest is replaced.

        `rows` has `SCORED_ROWS`, and a like file for each of `eval.sets`.
        The loss scale has become 1 if the evaluation overflowed fp16, and the trial goes on in fp32.
        """
        folder = self.at(step)
        manifest = folder.read_json(_MANIFEST, FORMAT)
        for name, content in rows.items():
            folder.write(name, content)
        files = manifest["files"] | {name: hashlib.sha256(rows[name]).hexdigest() for name in rows}
        added = {"format": FORMAT, "scores": scores, "kept_step": kept_step, "files": files}
        folder.write_json(_MANIFEST, manifest | added | {"loss_scale": loss_scale})

    def newest(self, until: int, note: Callable[[str], None]) -> Checkpoint | None:
        """Finds the newest intact checkpoint up to step `until`, and notes why it skips any newer one."""
        for step in reversed([step for step in self.steps() if step <= until]):
            if not (damage := self._damage(step)):
                manifest, history = self._manifest(step), json.loads(self.at(step).read(_HISTORY))
                history[-1] |= manifest.get("scores", {})
                return Checkpoint(self.at(step), history, manifest["loss_scale"])
            note(f"The checkpoint at step {step} cannot be used: {damage}. Going back to before it.")
        return None

    def has_weights(self, step: int) -> bool:
        """Whether the step's weights and scores are intact, whatever has become of its optimizer state."""
        return not self._damage(step, with_optimizer=False)

    def with_kept(self, steps: Iterable[int]) -> set[int]:
        """Adds the steps whose weights these checkpoints keep."""
        return {needed for step in steps for needed in (step, self._manifest(step).get("kept_step") or step)}

    def copy_from(self, other: "Checkpoints", until: int) -> list[StepRecord]:
        """Copies another trial's newest checkpoint up to step `until`, and returns its history, if any."""
        if not (newest := other.newest(until, lambda _: None)):
            return []
        steps = sorted(other.with_kept([len(newest.history)]))
        if not all(map(other.has_weights, steps)):
            return []
        for step in steps:
            with self.at(step).staged(_MANIFEST) as stage:
                other.at(step).copy_to(stage)
        return newest.history

    def prune(self, step: int, keep: int, also: Iterable[int | None] = ()) -> None:
        """Keeps the newest checkpoints up to `step` and those in `also`, with their kept weights."""
        saved = [earlier for earlier in self.steps() if earlier <= step]
        self.keep_only(self.with_kept(saved[-keep:] + [other for other in also if other in saved and other]))

    def keep_only(self, steps: set[int]) -> None:
        for old in set(self.steps()) - steps:
            self.at(old).delete()
        self._folder.delete_unfinished()

    def drop_optimizer(self, step: int) -> None:
        for name in filter(_is_optimizer, self.at(step).names()):
            self.at(step).remove(name)

    def _manifest(self, step: int) -> dict[str, Any]:
        """Any error but a missing or cut-off file is the storage's, and is no reason to give up a step."""
        try:
            return self.at(step).read_json(_MANIFEST, FORMAT)
        except (FileNotFoundError, ValueError):
            return {}

    def _damage(self, step: int, with_optimizer: bool = True) -> str | None:
        folder = self.at(step)
        if not (manifest := self._manifest(step)):
            return f"{folder.file(_MANIFEST)} is missing or cut off"
        for name, expected in manifest["files"].items():
            if _is_optimizer(name) and not with_optimizer:
                continue
            if not folder.has(name) or file_digest(folder.file(name)) != expected:
                return f"{folder.file(name)} is missing, cut off or changed"
        return None


def _is_optimizer(name: str) -> bool:
    """A large optimizer state has further, numbered files."""
    return name.startswith(Path(OPTIMIZER).stem)
