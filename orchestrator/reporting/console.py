"""Results for the terminal: the data, the leaderboard, sample completions, and lists of runs."""

import io
import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator import text
from orchestrator.dataprep.cache import DataSummary
from orchestrator.filenames import IDENTITY
from orchestrator.reporting import formatting
from orchestrator.reporting.formatting import format_param, format_score
from orchestrator.reporting.leaderboard import data_line, leaderboard, verdict
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.result import RunResult, scores_of
from orchestrator.text import UNLIMITED, counted, printable
from workers.data.sources import Source
from workers.sections.sweep import is_tune_object
from workers.spec import Spec
from workers.storage import Folder, is_remote

_MAX_CHARS = 200  # of each part of a sample
_MAX_NOTES = 5


def data_lines(data: DataSummary, first_drops: dict[str, str], sources: list[Source]) -> list[str]:
    lines = [data_line(data)]
    for reason, count in data.dropped.items():
        lines.append(f"Dropped {counted(count, 'row')} ({reason}), first at {first_drops[reason]}.")
    if data.truncated:
        lines.append(f"Truncated {counted(data.truncated, 'row')} to the length limit.")
    return lines + source_lines(sources)


def unscored_lines(data: DataSummary, spec: Spec) -> list[str]:
    if not (data.unscored and spec.metrics):
        return []
    rows = counted(data.unscored, "held-out row")
    return [f"Task metrics leave out {rows}, cut before the last reply. Raise data.max_length to score all."]


def source_lines(sources: list[Source]) -> list[str]:
    """Lists the choices that the readers made for these files, and the columns that were left out."""
    notes = list(dict.fromkeys(note for source in sources for note in source.notes))
    if len(notes) > _MAX_NOTES + 1:
        notes[_MAX_NOTES:] = [f"There are {len(notes) - _MAX_NOTES} more such notes on other files."]
    if unused := dict.fromkeys(name for source in sources for name in source.unused):
        notes.append(f"Columns that the model does not see: {', '.join(unused)}.")
    return notes


def print_run(console: Console, run: RunResult) -> None:
    console.print(Text.assemble("\n", (printable(run.name), "bold"), f"  {run.status}\n"))
    _print_leaderboard(console, run)
    for sample in run.samples:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        table.add_column(overflow="fold")
        if line := _one_line(sample.earlier_messages):  # its end leads to the prompt
            table.add_row("earlier", line if len(line) <= _MAX_CHARS else "…" + line[1 - _MAX_CHARS :])
        for label in ("prompt", "reference", "before", "after"):
            if (line := _one_line(getattr(sample, label))) or label != "reference":
                table.add_row(label, line if len(line) <= _MAX_CHARS else line[: _MAX_CHARS - 1] + "…")
        console.line()
        _print_trimmed(console, table)
    console.line()
    for line in verdict(run) + _overlap_lines(run.data) + _next_steps(run):
        console.print(printable(line), soft_wrap=True)


def _one_line(content: str) -> str:
    return printable(content.strip().replace("\n", " ↵ "))


def as_text(run: RunResult) -> str:
    console = text.console(buffer := io.StringIO())
    _print_leaderboard(console, run)
    plain = Text.from_ansi(buffer.getvalue()).plain.rstrip()  # Jupyter sets FORCE_COLOR
    return "\n".join(
        [f"{run.path}  {run.status}", plain, "", *verdict(run), *_overlap_lines(run.data)]
    ).strip()


def _print_leaderboard(console: Console, run: RunResult) -> None:
    headings, rows = leaderboard(run)
    table = formatting.plain_table(*headings)
    for row in rows:
        status = Text(row.cells[-1], formatting.STATUS_STYLES.get(row.status, ""))
        style = "bold" if row.is_best else {"base": "dim"}.get(row.status)
        table.add_row(*map(printable, row.cells[:-1]), status, style=style)
    _print_trimmed(console, table)


def _print_trimmed(console: Console, table: Table) -> None:
    """Prints a table without trailing spaces. A wide one wraps, since cropping it would cut numbers."""
    natural = console.measure(table, options=console.options.update_width(UNLIMITED)).maximum
    width = natural if all(column.no_wrap for column in table.columns) else console.width
    for segments in console.render_lines(table, console.options.update_width(width), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _overlap_lines(data: DataSummary) -> list[str]:
    if not data.overlap:
        return []
    rows = f"{data.overlap:,} of the {data.eval_rows:,} held-out rows"
    return [f"These scores flatter the model: {rows} overlap with its training rows."]


def _next_steps(run: RunResult) -> list[str]:
    lines = []
    if run.best and run.best.path:
        kind = Path(run.best.path).name
        winner = f"{run.path}/{kind}" if run.status == "finished" else run.best.path
        lines.append(f"{kind.capitalize()}: {winner if is_remote(winner) else short_path(Path(winner))}")
    if run.registered_model:
        lines.append(f"Registered as {run.registered_model}")
    if run.status in ("interrupted", "failed"):
        lines.append(f"To resume: {_resuming(run)}")
    return lines


def _resuming(run: RunResult) -> str:
    if is_remote(run.path):  # which this machine may be unable to read
        return "orchestrator run SPEC"
    sweep = read_spec(Folder(run.path)).sweep if Path(run.path, IDENTITY).exists() else None
    if sweep and (is_tune_object(sweep.search) or is_tune_object(sweep.scheduler)):
        return "call orchestrator.run again, with Ray Tune's objects"
    return f"orchestrator run {shlex.quote(str(short_path(Path(run.path, 'spec.yaml'))))}"


def print_runs(console: Console, runs: Sequence[RunResult]) -> None:
    columns = ["base", "start", "best"] if any(run.start for run in runs) else ["base", "best"]
    headings = ["run", "status", "trials", "metric", *columns, "settings"]
    table = formatting.plain_table(*headings, left=("run", "status", "metric", "settings"))
    for run in runs:
        status = Text(run.status, formatting.STATUS_STYLES.get(run.status, ""))
        metric = formatting.score_label(run.metric)
        holders = (getattr(run, column) for column in columns)
        scores = [format_score(scores_of(holder).get(run.metric) if holder else None) for holder in holders]
        params = run.best.params if run.best else {}
        settings = printable(" ".join(f"{key}={format_param(value)}" for key, value in params.items()))
        table.add_row(printable(run.name), status, str(len(run.trials)), metric, *scores, settings)
    _print_trimmed(console, table)


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
