"""The leaderboard and its verdict as text, the same on a terminal, in a notebook and in the report."""

from dataclasses import dataclass

from orchestrator import text
from orchestrator.dataprep.summary import DataSummary
from orchestrator.run_folder.result import RunResult, Scores, Trial, scores_of
from orchestrator.text import counted
from workers.sections import LOSS


@dataclass(frozen=True)
class Row:
    cells: list[str]
    status: str  # the trial's, or "base"
    won: bool


def score_names(run: RunResult) -> list[str]:
    """The one that ranks the trials comes first."""
    return list(dict.fromkeys([run.metric, *text.worth_showing(scores_of(run.base))]))


def leaderboard(run: RunResult) -> tuple[list[str], list[Row]]:
    """The headings, then the trials from best to worst, and the starting model."""
    keys, names = text.searched_keys(trial.params for trial in run.trials), score_names(run)
    compared = any(trial.gap for trial in run.trials)

    def scores(holder: Trial | Scores) -> list[str]:
        return [text.score(scores_of(holder).get(name)) for name in names]

    rows = []
    for trial in run.ranked():
        won, gap = trial == run.best and len(run.trials) > 1, trial.gap
        status = run.status if trial.status == "running" else trial.status
        cells = [trial.id, *(text.value(trial.params.get(key, "–")) for key in keys), str(trial.steps)]
        cells += scores(trial) + [f"{gap.low:+.3f} to {gap.high:+.3f}" if gap else ""] * compared
        rows.append(
            Row([*cells, status + (", best" if won else ", tied" * bool(gap and gap.tied))], status, won)
        )
    rows.append(
        Row(["base", *[""] * (len(keys) + 1), *scores(run.base), *[""] * (compared + 1)], "base", False)
    )
    headings = [
        "trial",
        *keys.values(),
        "steps",
        *map(text.heading, names),
        *["gap to best"] * compared,
        "status",
    ]
    return headings, rows


def verdict(run: RunResult) -> list[str]:
    lines = [run.error] if run.error else [f"{t.id} failed: {t.error}" for t in run.trials if t.error]
    if run.out_of_time:
        lines.append("sweep.max_time ended the sweep. Raise it and run again to go on.")
    best, smallest = run.best, run.smallest_tied
    if best is None or best.eval_loss is None:
        return lines
    for name in score_names(run):
        change = f"{text.score(scores_of(run.base)[name])} → {text.score(scores_of(best)[name])}"
        lines.append(
            f"Held-out {'loss' if name == LOSS else name}: {change} on {counted(run.data.eval_rows, 'row')}"
        )
    if smallest and any(trial.gap for trial in run.trials):
        lines.append("Gaps are 95% intervals. A trial whose gap includes 0 is tied with the best.")
        if smallest.id == best.id:
            lines.append(f"Nothing smaller is tied with {best.id}.")
        else:
            sizes = f"{smallest.parameters:,} parameters against {best.parameters:,}"
            lines.append(f"Smallest tied adapter: {smallest.id}, with {sizes}.")
    return lines


def data_line(data: DataSummary) -> str:
    parts = [f"{data.train_rows:,} to train on", f"{data.eval_rows:,} held out"]
    parts += [f"{count:,} beyond {key}" for key, count in data.unused.items()]
    parts += [f"{sum(data.dropped.values()):,} dropped"] * bool(data.dropped)
    blocks = f" They make {data.train_blocks:,} + {data.eval_blocks:,} blocks." if data.train_blocks else ""
    return f"Read {counted(data.rows_read, 'row')}: {', '.join(parts)}.{blocks}"
