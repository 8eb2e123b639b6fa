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
        self._saved, self._reserve = self.seconds, stored.get("reserve", 0.0)
        self._running_since: float | None = None

    @property
    def is_up(self) -> bool:
        """Whether the saved time leaves no more than the reserve. A later start will then agree."""
        return bool(self._saved + self._reserve >= self._limit)

    @property
    def seconds_left(self) -> float:
        return max(0, self._limit - self.seconds)

    def tick(self, running: bool, reserve: float = 0.0) -> None:
        """Spends time. `reserve` is how long the trials would need from here to end well."""
        now = time.monotonic()
        self.seconds += now - (self._running_since or now)
        self._running_since = now if running else None
        reserve = self._reserve if self.is_up else reserve
        due = not running or (not self.is_up and self.seconds + reserve >= self._limit)
        if self.seconds - self._saved > (0 if due else _SAVE_SECONDS):
            self._run.write_json(_FILE, {"format": FORMAT, "seconds": self.seconds, "reserve": reserve})
            self._saved, self._reserve = self.seconds, reserve
