"""Mirrors a run's trials in the trackers of `tracking.report_to`, each on a thread of its own."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from typing import Protocol

from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.tracking.tensorboard_writer import TensorBoardWriter
from orchestrator.tracking.wandb_writer import WandbWriter
from workers.contract.protocol import StepRecord, Steps
from workers.errors import first_line
from workers.secrets import redact
from workers.spec import Spec
from workers.storage import Folder

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0
_SILENCE_SECONDS = 30.0  # that the end of a run waits for one trial to be written
_STOPPING_SECONDS = 10.0  # that a run which was told to stop waits for all of them
_CHECK_SECONDS = 1.0


class Writer(Protocol):
    title: str
    pause_seconds: float  # between writes of a live run

    def write(self, run: RunResult, trial: Trial, records: list[StepRecord]) -> str:
        """Sends what the tracker lacks of a trial, and returns a sentence on where to see it."""

    def close(self) -> None:
        """Lets go of everything, without waiting. The next `write` finds out anew what the tracker has."""


WRITERS: dict[str, Callable[[Folder, Spec, str], Writer]] = {
    "tensorboard": TensorBoardWriter,
    "wandb": WandbWriter,
}


def reporters(folder: Folder, spec: Spec, run_id: str, tell: Callable[[str], None]) -> list["Reporter"]:
    named = [name for name in WRITERS if name in spec.tracking.report_to]
    return [Reporter(WRITERS[name](folder, spec, run_id), tell) for name in named]


class Reporter:
    """Call `sync_soon` with each new result, `wait` after the last one, and always `close`."""

    def __init__(self, writer: Writer, tell: Callable[[str], None]) -> None:
        self._writer, self._tell = writer, tell
        self._latest: tuple[RunResult, Steps] | None = None
        self._written: dict[str, object] = {}  # by trial, the state in which it was last written
        self._ending, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_syncing, name=writer.title, daemon=True)
        self._busy_since: float | None = None  # when the write that is under way began
        self._has_warned = self._has_told_where = False

    def sync_soon(self, run: RunResult, steps: Steps) -> None:
        is_first, self._latest = self._latest is None, (run, steps)
        if run.status != "running":
            self._ending.set()
        if is_first:
            self._thread.start()
        self._warn_if_silent()

    def wait(self, must_stop: Callable[[], bool]) -> None:
        """Waits for the last sync, for as long as the tracker answers."""
        deadline = None
        while self._thread.is_alive() and not self._warn_if_silent():
            if deadline is None and must_stop():
                deadline = time.monotonic() + _STOPPING_SECONDS
            if deadline is not None and time.monotonic() > deadline:
                self._warn("the run was stopped")
                return
            self._thread.join(_CHECK_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._ending.set()
        self._writer.close()

    def _keep_syncing(self) -> None:
        while self._latest and not self._closed.is_set():
            run, steps = self._latest
            worked = self._try_sync(run, steps)
            if run.status != "running":
                break
            self._ending.wait(self._writer.pause_seconds if worked else _RETRY_SECONDS)
        self._writer.close()

    def _try_sync(self, run: RunResult, steps: Steps) -> bool:
        try:
            for trial in run.trials:
                records = steps.get(trial.id, [])
                state = trial, len(records), run.status
                if self._written.get(trial.id) != state and not self._closed.is_set():
                    self._busy_since = time.monotonic()
                    self._tell_where(self._writer.write(run, trial, records))
                    self._written[trial.id] = state
        except Exception as error:
            if not self._closed.is_set():
                logger.error("%s failed\n%s", self._writer.title, redact(traceback.format_exc()))
                self._warn(first_line(error)[:300])
            self._writer.close()
            self._written = {}
            return False
        finally:
            self._busy_since = None
        if self._has_warned and run.status != "running" and not self._closed.is_set():
            self._tell(f"{self._writer.title} has caught up.")
        return True

    def _tell_where(self, where: str) -> None:
        if not (self._has_told_where or self._closed.is_set()):
            self._has_told_where = True
            self._tell(where)

    def _warn_if_silent(self) -> bool:
        since = self._busy_since
        if is_silent := since is not None and time.monotonic() - since > _SILENCE_SECONDS:
            self._warn(f"no answer in {_SILENCE_SECONDS:g} seconds")
        return is_silent

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._tell(
                f"{self._writer.title} is not being updated ({cause}). The run folder has everything, "
                "and the same `run` command sends what is missing."
            )
