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


class LiveSteps:
    """Only on a disk, since an object store charges for each request. Nothing depends on it."""

    def __init__(self, run: Folder) -> None:
        self._run, self._next = run, 0.0

    def write(self, ahead: dict[str, list[StepRecord]], lengths: dict[str, int]) -> None:
        if self._run.is_remote or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _PAUSE_SECONDS
        losses = {trial: [[one["step"], one["loss"]] for one in records] for trial, records in ahead.items()}
        with suppress(OSError):
            self._run.write(
                _FILE, json.dumps({"format": FORMAT, "losses": losses, "lengths": lengths}).encode()
            )

    def clear(self) -> None:
        if not self._run.is_remote:
            with suppress(OSError):
                self._run.remove(_FILE)


def read_live(run: Folder) -> tuple[dict[str, list[StepRecord]], dict[str, int]]:
    """By trial: its newest steps, and how many it is to take."""
    try:
        content = {"losses": {}, "lengths": {}} if run.is_remote else run.read_json(_FILE, FORMAT)
    except (OSError, ValueError, OrchestratorError):
        return {}, {}
    steps = {
        trial: [{"step": at, "loss": loss} for at, loss in one] for trial, one in content["losses"].items()
    }
    return steps, content["lengths"]
