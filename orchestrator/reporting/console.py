"""Results as people read them: the data, the leaderboard, sample answers, and lists of runs."""

import io
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator import text
from orchestrator.dataprep.summary import DataSummary
from orchestrator.reporting import leaderboard as board
from orchestrator.run_folder.result import RunResult, scores_of
from orchestrator.text import counted
from workers.data.sources import Source
from workers.storage import is_remote

_LONGEST_ANSWER = 200
_MOST_NOTES = 5


def data_lines(data: DataSummary, first_drops: dict[str, str], sources: list[Source]) -> list[str]:
    lines = [board.data_line(data)]
    for reason, count in data.dropped.items():
        lines.append(f"Dropped {counted(count, 'row')} ({reason}), first at {first_drops[reason]}.")
    if data.truncated:
        lines.append(f"Truncated {counted(data.truncated, 'row')} to the length limit.")
    return lines + source_lines(sources)


def source_lines(sources: list[Source]) -> list[str]:
    """The choices that were made in reading them."""
    notes = list(dict.fromkeys(note for source in sources for note in source.notes))
    if len(notes) > _MOST_NOTES + 1:
        notes[_MOST_NOTES:] = [f"There are {len(notes) - _MOST_NOTES} more such notes on other files."]
    unused = dict.fromkeys(name for source in sources for name in source.unused)
    return notes + [f"Columns that the model does not see: {', '.join(unused)}."] * bool(unused)


def print_run(console: Console, run: RunResult) -> None:
    console.print(Text.assemble("\n", (text.printable(run.name), "bold"), f"  {run.status}\n"))
    _print_leaderboard(console, run)
    for sample in run.samples:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for label, words in vars(sample).items():
            if words or label != "reference":
                grid.add_row(label, _one_line(words))
        console.line()
        _print_trimmed(console, grid)
    console.line()
    for line in board.verdict(run) + _where_to_go(run):
        console.print(text.printable(line), soft_wrap=True)


def as_text(run: RunResult) -> str:
    console = text.console(buffer := io.StringIO())
    _print_leaderboard(console, run)
    plain = Text.from_ansi(buffer.getvalue()).plain.rstrip()  # Jupyter sets FORCE_COLOR
    return "\n".join([f"{run.path}  {run.status}", plain, "", *board.verdict(run)]).strip()


def _print_leaderboard(console: Console, run: RunResult) -> None:
    headings, rows = board.leaderboard(run)
    grid = text.table(*headings)
    for row in rows:
        status = Text(row.cells[-1], text.STATUS_STYLES.get(row.status, ""))
        style = "bold" if row.won else "dim" if row.status == "base" else None
        grid.add_row(*map(text.printable, row.cells[:-1]), status, style=style)
    _print_trimmed(console, grid)


def _print_trimmed(console: Console, grid: Table) -> None:
    """A table that is wider than the terminal is left to wrap, since cutting it would cut numbers."""
    natural = console.measure(grid, options=console.options.update_width(text.UNLIMITED)).maximum
    width = natural if all(column.no_wrap for column in grid.columns) else console.width
    for segments in console.render_lines(grid, console.options.update_width(width), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _where_to_go(run: RunResult) -> list[str]:
    lines = []
    if run.best and run.best.path:
        kind = Path(run.best.path).name
        winner = f"{run.path}/{kind}" if run.status == "finished" else run.best.path
        lines.append(f"{kind.capitalize()}: {winner if is_remote(winner) else short_path(Path(winner))}")
    if run.registered_model:
        lines.append(f"Registered as {run.registered_model}")
    if run.status in ("interrupted", "failed"):
        spec = "SPEC" if is_remote(run.path) else short_path(Path(run.path, "spec.yaml"))
        lines.append(f"To resume: orchestrator run {spec}")
    return lines


def print_runs(console: Console, runs: Sequence[RunResult]) -> None:
    headings = ["run", "status", "trials", "metric", "base", "best", "settings"]
    grid = text.table(*headings, left=("run", "status", "metric", "settings"))
    for run in runs:
        best = run.best
        params = " ".join(f"{key}={text.value(value)}" for key, value in best.params.items()) if best else ""
        grid.add_row(
            text.printable(run.name),
            Text(run.status, text.STATUS_STYLES.get(run.status, "")),
            str(len(run.trials)),
            text.heading(run.metric),
            text.score(scores_of(run.base).get(run.metric)),
            text.score(scores_of(best).get(run.metric) if best else None),
            text.printable(params),
        )
    _print_trimmed(console, grid)


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _one_line(words: str) -> str:
    line = text.printable(words.strip().replace("\n", " ↵ "))
    return line if len(line) <= _LONGEST_ANSWER else line[: _LONGEST_ANSWER - 1] + "…"
