"""Progress of a long pass over the rows."""

import time
from collections.abc import Callable

Report = Callable[[str], None]  # such as `Progress.stage`

_SECONDS = (2, 30)  # between reports, the least and the most


def unreported(message: str) -> None:
    pass


class Meter:
    """Passes messages on ever more rarely, since a log keeps each as a line. A quick pass reports nothing."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._started = self._reported = time.monotonic()

    def __call__(self, message: str) -> None:
        now, (least, most) = time.monotonic(), _SECONDS
        if now - self._reported >= min(max((now - self._started) / 10, least), most):
            self._reported = now
            self._report(message)
