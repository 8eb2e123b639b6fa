"""Progress of runs: a live table on a terminal or in a notebook, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self, TextIO

from rich.console import Group, RenderableType
from rich.spinner import Spinner
from rich.text import Text

from orchestrator.reporting import formatting
from orchestrator.reporting.formatting import STATUS_STYLES, format_param, format_score, score_label
from orchestrator.reporting.screens import Silent, open_screen
from orchestrator.text import counted, duration, printable
from workers.sections import LOSS, Params
from workers.storage import Folder

_LOG_INTERVAL_SECONDS = 30
_MAX_ROWS = 16
_BAR_WIDTH = 10
_CURRENT: ContextVar["Progress | None"] = ContextVar("progress", default=None)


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
    set_losses: dict[str, float | None] = field(default_factory=dict)  # at the same step as `score`

    @property
    def speed(self) -> str:
        return f"{self.tokens_per_second:,.0f}" if self.tokens_per_second else "–"


@dataclass(frozen=True)
class SweepProgress:
    trials: list[TrialProgress]
    planned: int  # trials, with those to come
    metric: str = LOSS
    seconds_left: float | None = None  # at most, for the whole job
    may_run_fewer: bool = False  # trials than are planned

    @property
    def of_total(self) -> str:
        return f"of up to {self.planned}" if self.may_run_fewer else f"of {self.planned}"

    @property
    def time_left(self) -> str:
        return "" if self.seconds_left is None else f"up to {duration(self.seconds_left)} left"


class JobProgress:
    """One job's part of the display."""

    def __init__(self, prefix: str, log: Callable[[str], None], live: bool) -> None:
        self._prefix, self._log, self._live = prefix, log, live
        self.current_stage = ""
        self._sweep = SweepProgress([], 0)
        self._noted: set[str] = set()
        self._printed: dict[str, tuple[float, TrialProgress]] = {}

    def stage(self, message: str) -> None:
        """Sets what the job is doing now."""
        if message and message != self.current_stage and not self._live:
            self._log(self._prefix + message)
        self.current_stage = message or self.current_stage

    def end(self) -> None:
        self.current_stage = ""

    def note(self, message: str) -> None:
        """Prints a line that stays on the screen, once, however many worker groups send it."""
        if message not in self._noted:
            self._noted.add(message)
            self.line(message)

    def line(self, message: str) -> None:
        self._log(self._prefix + message)

    def trials(self, sweep: SweepProgress) -> None:
        resumed = not self._sweep.planned  # the first call has only the rows of an earlier attempt
        self._sweep = sweep
        if self._live:
            return
        for row in sweep.trials:
            printed_at, last = self._printed.setdefault(row.id, (time.monotonic(), row))
            overdue = row.step != last.step and time.monotonic() - printed_at > _LOG_INTERVAL_SECONDS
            new_and_scored = last is row and row.score is not None and not resumed
            if overdue or new_and_scored or (row.status, row.score) != (last.status, last.score):
                self._printed[row.id] = time.monotonic(), row
                self._log(self._prefix + _plain_row(row, sweep))

    def table(self, max_rows: int) -> list[RenderableType]:
        rows, metric = self._sweep.trials, self._sweep.metric
        keys = formatting.searched_keys(row.params for row in rows)
        sets = rows[0].set_losses if rows else {}
        headers = ["trial", *keys.values(), "progress", "loss", score_label(metric), *sets, "tok/s"]
        table = formatting.plain_table(*headers, left=("trial", "progress"))
        visible = {row.id for row in sorted(rows, key=lambda row: row.status == "running")[-max_rows:]}
        for row in (row for row in rows if row.id in visible):
            running = row.status == "running"
            label = formatting.status_label(row.status)
            filled = _BAR_WIDTH * row.step // row.steps
            bar = Text.assemble(("━" * filled, "cyan"), ("─" * (_BAR_WIDTH - filled), "dim"))
            state = bar if running else Text(label.ljust(_BAR_WIDTH), STATUS_STYLES[row.status])
            params = [format_param(row.params.get(key, "–")) for key in keys]
            progress = Text.assemble(state, f" {row.step}/{row.steps}")
            scores = map(format_score, (row.loss, row.score, *row.set_losses.values()))
            table.add_row(row.id, *params, progress, *scores, row.speed)
        return ["", table, ""] if rows else []

    def headline(self) -> Text:
        sweep = self._sweep
        running = [str(number) for number, row in enumerate(sweep.trials, 1) if row.status == "running"]
        parts = [f"trial {', '.join(running)} {sweep.of_total}"] if sweep.planned > 1 else []
        state = ", ".join(filter(None, [*parts, sweep.time_left])) if running else ""
        return Text.assemble(printable(self._prefix + self.current_stage), (state and f"  {state}", "dim"))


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
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)
        self._screen.stop()

    @property
    def is_live(self) -> bool:
        return self._screen.live

    def of(self, run: Folder) -> JobProgress:
        if run not in self._jobs:
            job = JobProgress(f"{run.name}: " if self.several else "", self._log, self._screen.live)
            self._jobs = self._jobs | {run: job}  # replaced, because another thread draws it
        return self._jobs[run]

    def stage(self, message: str) -> None:
        """Sets what is happening now to all jobs."""
        if message and message != self._stage and not self._screen.live:
            self._log(message)
        self._stage = message

    def _log(self, message: str) -> None:
        self._screen.log(("" if self._screen.live else f"[{self._elapsed():>6}] ") + printable(message))

    def _elapsed(self) -> str:
        return duration(time.monotonic() - self._started)

    def _render(self) -> RenderableType:
        jobs = [job for job in self._jobs.values() if job.current_stage]
        parts: list[RenderableType] = []
        for job in jobs:
            table = job.table(max(2, _MAX_ROWS // len(jobs)))
            parts += [job.headline(), *table[1:]] if self.several else table
        last = jobs[0].headline() if jobs and not (self.several or self._stage) else Text(self._stage)
        self._spinner.update(text=Text.assemble(last, (f"  {self._elapsed()}", "dim")))
        return Group(*parts, self._spinner)


class Watcher(Progress):
    """Passes each stage, and each count of rows, to a function. An error of that function ends the work."""

    def __init__(self, on_stage: Callable[[str], object]) -> None:
        super().__init__(sys.stderr, enabled=False)
        self._screen, self._on_stage = Silent(), on_stage

    def stage(self, message: str) -> None:
        super().stage(message)
        self._on_stage(message)


def announce(stage: str) -> None:
    """Names what is happening now, where progress is being shown."""
    if progress := _CURRENT.get():
        progress.stage(stage)


@contextmanager
def counter(stage: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts rows as done. A log gets a line only now and then."""
    current, done = _CURRENT.get(), 0
    started = logged_at = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, logged_at
        done, now = done + rows, time.monotonic()
        line = (
            f"{stage}: {done:,} of {counted(total, 'row')}" if total else f"{stage}: {counted(done, 'row')}"
        )
        if total and 0 < done < total:
            line += f", about {duration((now - started) * (total - done) / done)} left"
        if progress.is_live:
            progress.stage(line)
        elif now - logged_at > _LOG_INTERVAL_SECONDS:
            logged_at = now
            print(printable(line), file=sys.stderr, flush=True)

    with nullcontext(current) if current else Progress(sys.stderr) as progress:
        before = progress._stage
        advance(0)
        yield advance
        progress.stage(before)


def log_note(note: str) -> None:
    """Writes a line to standard error, above the spinner if there is one."""
    if (progress := _CURRENT.get()) and progress.is_live:
        progress._log(note)
    else:
        print(printable(note), file=sys.stderr, flush=True)


def _plain_row(row: TrialProgress, sweep: SweepProgress) -> str:
    params = "".join(f" {key}={format_param(setting)}" for key, setting in row.params.items())
    place = f" ({sweep.trials.index(row) + 1} {sweep.of_total})" if sweep.planned > 1 else ""
    state = (sweep.time_left if row.status == "running" else "") or formatting.status_label(row.status)
    scores = formatting.scores_line({"loss": row.loss, sweep.metric: row.score} | row.set_losses)
    return f"{row.id}{place}{params}: step {row.step}/{row.steps}, {scores}, {row.speed} tokens/s, {state}"
