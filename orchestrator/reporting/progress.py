"""Progress of runs: a live table on a terminal or in a notebook, and plain lines elsewhere."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TextIO

from rich.console import Group, RenderableType
from rich.spinner import Spinner
from rich.text import Text

from orchestrator import text
from orchestrator.reporting.screens import open_screen
from workers.sections import LOSS, Params
from workers.storage import Folder

_LINE_SECONDS = 30
_MOST_ROWS = 16
_BAR = 10


@dataclass(frozen=True)
class TrialProgress:
    id: str
    params: Params
    status: str
    step: int
    steps: int
    loss: float | None
    score: float | None  # on the metric that trials are ranked by
    tokens_per_second: float | None
    step_seconds: float | None

    @property
    def speed(self) -> str:
        return f"{self.tokens_per_second:,.0f}" if self.tokens_per_second else "–"

    @property
    def time_left(self) -> str:
        return text.duration((self.steps - self.step) * self.step_seconds) if self.step_seconds else "–"


class JobProgress:
    """One job's part of the display."""

    def __init__(self, prefix: str, say: Callable[[str], None], live: bool) -> None:
        self._prefix, self._say, self._live = prefix, say, live
        self.doing = ""
        self._rows: list[TrialProgress] = []
        self._planned, self._metric = 0, LOSS
        self._noted: set[str] = set()
        self._printed: dict[str, tuple[float, TrialProgress]] = {}

    def stage(self, what: str) -> None:
        """What is happening now."""
        if what and what != self.doing and not self._live:
            self._say(self._prefix + what)
        self.doing = what or self.doing

    def end(self) -> None:
        self.doing = ""

    def note(self, what: str) -> None:
        """Something that stays on the screen. Each is said once, however many groups say it."""
        if what not in self._noted:
            self._noted.add(what)
            self._say(self._prefix + what)

    def trials(self, rows: list[TrialProgress], planned: int, metric: str) -> None:
        resumed = not self._planned  # and so these rows are old news
        self._rows, self._planned, self._metric = rows, planned, metric
        for row in [] if self._live else rows:
            at, last = self._printed.setdefault(row.id, (time.monotonic(), row))
            overdue = row.step != last.step and time.monotonic() - at > _LINE_SECONDS
            new_and_scored = last is row and row.score is not None and not resumed
            if overdue or new_and_scored or (row.status, row.score) != (last.status, last.score):
                self._printed[row.id] = time.monotonic(), row
                self._say(self._prefix + _plain_row(row, metric))

    def table(self, most_rows: int) -> list[RenderableType]:
        return ["", _table(self._rows, self._metric, most_rows), ""] if self._rows else []

    def headline(self) -> Text:
        ended = sum(row.status != "running" for row in self._rows)
        count = f"  {ended} of {self._planned} trials ended" if self._rows and self._planned > 1 else ""
        return Text.assemble(text.printable(self._prefix + self.doing), (count, "dim"))


class Progress:
    def __init__(self, file: TextIO, enabled: bool = True, several: bool = False) -> None:
        self.several = several
        self._started = time.monotonic()
        self._stage = ""
        self._jobs: dict[Folder, JobProgress] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._screen = open_screen(file, enabled, self._render)

    def __enter__(self) -> Self:
        self._screen.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._screen.stop()

    def of(self, run: Folder) -> JobProgress:
        if run not in self._jobs:
            job = JobProgress(f"{run.name}: " * self.several, self._say, self._screen.live)
            self._jobs = self._jobs | {run: job}  # replaced, because another thread draws it
        return self._jobs[run]

    def stage(self, what: str) -> None:
        """What is happening now to all jobs."""
        if what and what != self._stage and not self._screen.live:
            self._say(what)
        self._stage = what

    def _say(self, what: str) -> None:
        self._screen.say(("" if self._screen.live else f"[{self._elapsed():>6}] ") + text.printable(what))

    def _elapsed(self) -> str:
        return text.duration(time.monotonic() - self._started)

    def _render(self) -> RenderableType:
        jobs = [job for job in self._jobs.values() if job.doing]
        parts: list[RenderableType] = []
        for job in jobs:
            table = job.table(max(2, _MOST_ROWS // len(jobs)))
            parts += [job.headline(), *table[1:]] if self.several else table
        last = jobs[0].headline() if jobs and not (self.several or self._stage) else Text(self._stage)
        self._spinner.update(text=Text.assemble(last, (f"  {self._elapsed()}", "dim")))
        return Group(*parts, self._spinner)


def _table(rows: list[TrialProgress], metric: str, most_rows: int) -> RenderableType:
    keys = text.searched_keys(row.params for row in rows)
    headers = ["trial", *keys.values(), "progress", "loss", text.heading(metric), "tok/s", "left"]
    grid = text.table(*headers, left=("trial", "progress"))
    visible = {row.id for row in sorted(rows, key=lambda row: row.status == "running")[-most_rows:]}
    for row in (row for row in rows if row.id in visible):
        running, filled = row.status == "running", _BAR * row.step // row.steps
        bar = Text.assemble(("━" * filled, "cyan"), ("─" * (_BAR - filled), "dim"))
        state = bar if running else Text(row.status.ljust(_BAR), text.STATUS_STYLES[row.status])
        grid.add_row(
            row.id,
            *(text.value(row.params.get(key, "–")) for key in keys),
            Text.assemble(state, f" {row.step}/{row.steps}"),
            text.score(row.loss),
            text.score(row.score),
            row.speed,
            row.time_left if running else "",
        )
    return grid


def _plain_row(row: TrialProgress, metric: str) -> str:
    params = "".join(f" {key}={text.value(setting)}" for key, setting in row.params.items())
    state = f"{row.time_left} left" if row.status == "running" else row.status
    scores = text.scores_line({"loss": row.loss, metric: row.score})
    return f"{row.id}{params}: step {row.step}/{row.steps}, {scores}, {row.speed} tokens/s, {state}"
