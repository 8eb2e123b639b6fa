"""Progress while a run is under way: a live table on a terminal, and plain lines anywhere else."""

import time
from dataclasses import dataclass
from types import TracebackType
from typing import Self, TextIO

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from orchestrator.terminal import text
from workers.spec import Params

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
    eval_loss: float | None
    tokens_per_second: float | None
    step_seconds: float | None

    @property
    def speed(self) -> str:
        return f"{self.tokens_per_second:,.0f}" if self.tokens_per_second else "–"

    @property
    def time_left(self) -> str:
        return text.duration((self.steps - self.step) * self.step_seconds) if self.step_seconds else "–"


class Progress:
    def __init__(self, file: TextIO, enabled: bool = True) -> None:
        self._console = text.console(file)
        self._console.quiet = not enabled
        self._interactive = enabled and file.isatty() and not self._console.is_dumb_terminal
        self._started = time.monotonic()
        self._stage = ""
        self._spinner = Spinner("dots", style="cyan")
        self._rows: list[TrialProgress] = []
        self._planned = 0
        self._noted: set[str] = set()
        self._printed: dict[str, tuple[float, TrialProgress]] = {}
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self._interactive:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._interactive:
            self._live.stop()

    def stage(self, what: str) -> None:
        """What is happening now."""
        if what != self._stage and not self._interactive:
            self._line(what)
        self._stage = what

    def note(self, what: str) -> None:
        """Something that stays on the screen. Each is said once, however many groups say it."""
        if what not in self._noted:
            self._noted.add(what)
            self._line(text.printable(what))

    def trials(self, rows: list[TrialProgress], planned: int) -> None:
        steps_before = [row.step for row in self._rows]
        if self._stage.startswith("Starting") and steps_before and steps_before != [row.step for row in rows]:
            self.stage("Training")
        self._rows, self._planned = rows, planned
        for row in [] if self._interactive else rows:
            at, last = self._printed.setdefault(row.id, (time.monotonic(), row))
            overdue = row.step != last.step and time.monotonic() - at > _LINE_SECONDS
            if overdue or (row.status, row.eval_loss) != (last.status, last.eval_loss):
                self._printed[row.id] = time.monotonic(), row
                self._line(_plain_row(row))

    def _line(self, what: str) -> None:
        stamp = "" if self._interactive else f"[{text.duration(time.monotonic() - self._started):>6}] "
        self._console.print(stamp + what, soft_wrap=True)

    def _render(self) -> RenderableType:
        ended = sum(row.status != "running" for row in self._rows)
        count = f"{ended} of {self._planned} trials ended, " if self._rows and self._planned > 1 else ""
        elapsed = text.duration(time.monotonic() - self._started)
        self._spinner.update(text=Text.assemble(self._stage, (f"  {count}{elapsed}", "dim")))
        return Group("", _table(self._rows), "", self._spinner) if self._rows else self._spinner


def _table(rows: list[TrialProgress]) -> RenderableType:
    keys = text.searched_keys(row.params for row in rows)
    headers = ["trial", *keys.values(), "progress", "loss", "eval loss", "tok/s", "left"]
    grid = text.table(*headers, left=("trial", "progress"))
    visible = {row.id for row in sorted(rows, key=lambda row: row.status == "running")[-_MOST_ROWS:]}
    for row in (row for row in rows if row.id in visible):
        running, filled = row.status == "running", _BAR * row.step // row.steps
        bar = Text.assemble(("━" * filled, "cyan"), ("─" * (_BAR - filled), "dim"))
        state = bar if running else Text(row.status.ljust(_BAR), text.STATUS_STYLES[row.status])
        grid.add_row(
            row.id,
            *(text.value(row.params.get(key, "–")) for key in keys),
            Text.assemble(state, f" {row.step}/{row.steps}"),
            text.loss(row.loss),
            text.loss(row.eval_loss),
            row.speed,
            row.time_left if running else "",
        )
    return grid


def _plain_row(row: TrialProgress) -> str:
    params = "".join(f" {key}={text.value(setting)}" for key, setting in row.params.items())
    state = f"{row.time_left} left" if row.status == "running" else row.status
    losses = f"loss {text.loss(row.loss)}, eval loss {text.loss(row.eval_loss)}"
    return f"{row.id}{params}: step {row.step}/{row.steps}, {losses}, {row.speed} tokens/s, {state}"
