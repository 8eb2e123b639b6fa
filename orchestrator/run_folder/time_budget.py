"""The time that a run has had workers, over all its starts."""

import math
import time

from workers.spec import Spec
from workers.storage import Folder

FORMAT = 1
_FILE = "clock.json"
_SAVE_SECONDS = 5


class TimeBudget:
    def __init__(self, run: Folder, spec: Spec) -> None:
        self._run = run
        self._limit = spec.sweep.max_seconds if spec.sweep else math.inf
        self.seconds: float = run.read_json(_FILE, FORMAT)["seconds"] if run.has(_FILE) else 0.0
        self._saved = self.seconds
        self._running_since: float | None = None

    @property
    def is_up(self) -> bool:
        """Whether the saved time has reached the limit. A later start will then agree."""
        return self._saved >= self._limit

    def tick(self, running: bool) -> None:
        now = time.monotonic()
        self.seconds += now - (self._running_since or now)
        self._running_since = now if running else None
        due = not running or self._saved < self._limit <= self.seconds
        if self.seconds - self._saved > (0 if due else _SAVE_SECONDS):
            self._run.write_json(_FILE, {"format": FORMAT, "seconds": self.seconds})
            self._saved = self.seconds
