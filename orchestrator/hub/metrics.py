"""Sends the trials' steps to the Hub while they train, from a thread of its own."""

import json
import math
import threading
from collections.abc import Callable
from time import monotonic

from orchestrator.hub.client import Repository
from workers.contract.protocol import Steps
from workers.errors import OrchestratorError
from workers.sections import Hub

_INTERVAL_SECONDS = 600
_JOIN_SECONDS = 60


def metric_files(steps: Steps) -> dict[str, bytes]:
    return {
        f"metrics/{trial}.jsonl": "".join(json.dumps(record) + "\n" for record in records).encode()
        for trial, records in steps.items()
        if records
    }


class MetricsUploader:
    def __init__(self, hub: Hub, note: Callable[[str], None], now: Callable[[], float] = monotonic) -> None:
        self._hub, self._note, self._now = hub, note, now
        self._last = -math.inf
        self._thread = threading.Thread()

    def offer(self, steps: Steps) -> None:
        """Starts an upload in the background, if one is due."""
        is_due = self._now() - self._last >= _INTERVAL_SECONDS and not self._thread.is_alive()
        if self._hub.metrics and is_due and any(steps.values()):
            self._last = self._now()
            self._thread = threading.Thread(target=self._upload, args=(steps,), daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """Waits for an upload under way, so that it does not land after the final one."""
        if self._thread.is_alive():
            self._thread.join(_JOIN_SECONDS)

    def _upload(self, steps: Steps) -> None:
        try:
            Repository(str(self._hub.repo), self._hub.private).commit(metric_files(steps), "Upload metrics")
        except OrchestratorError as error:
            self._note(f"The metrics were not uploaded, and training goes on: {error}")
