"""The steps that a running trial has taken since its last evaluation, for other processes to draw."""

import json
import time
from contextlib import suppress

from workers.contract.protocol import StepRecord
from workers.errors import OrchestratorError
from workers.storage import Folder

FORMAT = 1
_FILE = ".live.json"
_PAUSE_SECONDS = 1


class LiveMetrics:
    """The file's writer. It works only on a disk, since an object store charges for each request."""

    def __init__(self, run: Folder) -> None:
        self._run, self._next = run, 0.0

    def write(self, steps: dict[str, list[StepRecord]], lengths: dict[str, int]) -> None:
        if self._run.is_remote or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _PAUSE_SECONDS
        losses = {trial: [[record["step"], record["loss"]] for record in steps[trial]] for trial in steps}
        content = {"format": FORMAT, "losses": losses, "lengths": lengths}
        with suppress(OSError):  # nothing depends on it
            self._run.write(_FILE, json.dumps(content).encode())

    def clear(self) -> None:
        if not self._run.is_remote:
            with suppress(OSError):
                self._run.remove(_FILE)


def read_live(run: Folder) -> tuple[dict[str, list[StepRecord]], dict[str, int]]:
    """Reads each trial's newest steps, and how many steps it is to take."""
    with suppress(OSError, ValueError, OrchestratorError):
        if not run.is_remote:
            content = run.read_json(_FILE, FORMAT)
            losses = content["losses"]
            steps = {id_: [{"step": step, "loss": loss} for step, loss in losses[id_]] for id_ in losses}
            return steps, content["lengths"]
    return {}, {}
