"""Results as people read them: the data, the leaderboard, sample answers, and lists of runs."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from orchestrator.plan import counted
from orchestrator.results import DataSummary, Run, ranked
from orchestrator.terminal import text
from workers.data.sources import Source

_LONGEST_ANSWER = 200


def data_lines(data: DataSummary, first_drops: dict[str, str], sources: list[Source]) -> list[str]:
    parts = [f"{data.train_rows:,} to train on", f"{data.eval_rows:,} held out"]
    parts += [f"{count:,} beyond {key}" for key, count in data.unused.items()]
    parts += [f"{sum(data.dropped.values()):,} dropped"] * bool(data.dropped)
    lines = [f"Read {counted(data.rows_read, 'row')}: {', '.join(parts)}."]
    for reason, count in data.dropped.items():
        lines.append(f"Dropped {counted(count, 'row')} ({reason}), first at {first_drops[reason]}.")
    if data.truncated:
        lines.append(f"Truncated {counted(data.truncated, 'row')} to the length limit.")
    return lines + unused_column_lines(sources)


def unused_column_lines(sources: list[Source]) -> list[str]:
    unused = dict.fromkeys(name for source in sources for name in source.unused)
    return [f"Columns that the model does not see: {', '.join(unused)}."] * bool(unused)


def print_run(console: Console, run: Run) -> None:
    console.print(Text.assemble("\n", (Path(run.path).name, "bold"), f"  {run.status}\n"))
    keys = text.searched_keys(trial.params for trial in run.trials)
    grid = text.table("trial", *keys.values(), "steps", "eval loss", "status")
    for trial in ranked(run.trials):
        won = trial == run.best and len(run.trials) > 1
        status = run.status if trial.status == "running" else trial.status
        grid.add_row(
            trial.id,
            *(text.value(trial.params.get(key, "–")) for key in keys),
            str(trial.steps),
            text.loss(trial.eval_loss),
            Text(status + ", best" * won, text.STATUS_STYLES.get(status, "")),
            style="bold" if won else None,
        )
    grid.add_row("base", *[""] * (len(keys) + 1), text.loss(run.base.eval_loss), "", style="dim")
    console.print(grid)
    for sample in run.samples:
        console.print()
        for label, words in vars(sample).items():
            console.print(Text.assemble((f"{label:<11}", "dim"), _one_line(words)), soft_wrap=True)
    console.print()
    for line in _closing_lines(run):
        console.print(text.printable(line), soft_wrap=True)


def _closing_lines(run: Run) -> list[str]:
    lines = [run.error] if run.error else [f"{t.id} failed: {t.error}" for t in run.trials if t.error]
    if run.best and run.best.eval_loss is not None:
        change = f"{text.loss(run.base.eval_loss)} → {text.loss(run.best.eval_loss)}"
        lines.append(f"Held-out loss: {change} on {counted(run.data.eval_rows, 'row')}")
    if run.best and run.best.path:
        kind = Path(run.best.path).name
        winner = Path(run.path, kind) if run.status == "finished" else Path(run.best.path)
        lines.append(f"{kind.capitalize()}: {short_path(winner)}")
    if run.status in ("interrupted", "failed"):
        lines.append(f"To resume: orchestrator run {short_path(Path(run.path, 'spec.yaml'))}")
    return lines


def print_runs(console: Console, runs: list[Run]) -> None:
    grid = text.table(
        "run", "status", "trials", "base loss", "best loss", "best", left=("run", "status", "best")
    )
    for run in runs:
        best = run.best
        params = " ".join(f"{key}={text.value(value)}" for key, value in best.params.items()) if best else ""
        grid.add_row(
            Path(run.path).name,
            Text(run.status, text.STATUS_STYLES.get(run.status, "")),
            str(len(run.trials)),
            text.loss(run.base.eval_loss),
            text.loss(best.eval_loss if best else None),
            params,
        )
    console.print(grid)


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _one_line(words: str) -> str:
    line = text.printable(words.strip().replace("\n", " ↵ "))
    return line if len(line) <= _LONGEST_ANSWER else line[: _LONGEST_ANSWER - 1] + "…"
