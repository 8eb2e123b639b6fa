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
        stored = run.read_json(_FILE, FORMAT) if run.has(_FILE) else {"seconds": 0.0}
        self.seconds: float = stored["seconds"]
        self._saved = self.seconds
        self._spent_limit: float = stored.get("spent_limit", 0.0)  # the last one that ran out
        self._running_since: float | None = None

    @property
    def is_up(self) -> bool:
        """Whether the saved time has used up the limit. A later start will then agree."""
        return self._limit <= max(self._saved, self._spent_limit)

    @property
    def seconds_left(self) -> float:
        return max(0, self._limit - self.seconds)

    def tick(self, running: bool, reserve: float = 0.0) -> None:
        """Spends time. It is up once no more than `reserve` is left, which the trials need to end well."""
        now = time.monotonic()
        self.seconds += now - (self._running_since or now)
        self._running_since = now if running else None
        runs_out = not self.is_up and self.seconds + reserve >= self._limit
        if self.seconds - self._saved > (0 if runs_out or not running else _SAVE_SECONDS):
            spent = self._limit if runs_out else self._spent_limit
            self._run.write_json(_FILE, {"format": FORMAT, "seconds": self.seconds, "spent_limit": spent})
            self._saved, self._spent_limit = self.seconds, spent
