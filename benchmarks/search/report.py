"""The results as Markdown tables."""

from statistics import median

import pyarrow as pa

from benchmarks.search.contenders import Measured
from benchmarks.search.tasks import SEEDS, TASKS
from orchestrator.sweep.bootstrap import gaps
from workers.sections import LOSS

Results = dict[tuple[str, str], Measured]  # by task and contender

_SHOWN = ("grid", "first-release", "plain", "sweep-seed0")


def report(results: Results) -> str:
    headings = "Task | Contender | Loss | Gap to the grid | Epochs | Evaluation | Wall | Rank, rate, steps"
    rows = [
        _row(results[task, name], results) for task in TASKS for name in _SHOWN if (task, name) in results
    ]
    seeds = [row for task in TASKS for row in _rows_by_seed(task, results)]
    by_seed = "Task | Search | Loss by seed | Median | Gap to TPE | Epochs"
    return f"{_table(headings, rows)}\n\n{_table(by_seed, seeds)}"


def _rows_by_seed(task: str, results: Results) -> list[list[str]]:
    """Has a row for each search that has all its seeds. The gap is between the two median runs."""
    rows, reference = [], None
    for name in ("tpe", "sweep"):
        keys = [(task, f"{name}-seed{seed}") for seed in range(SEEDS)]
        if all(key in results for key in keys):
            runs = [results[key] for key in keys]
            middle = sorted(runs, key=lambda run: run.loss)[SEEDS // 2]
            losses = ", ".join(f"{run.loss:.3f}" for run in runs)
            epochs = f"{median(run.epochs for run in runs):.1f}"
            rows.append([task, name, losses, f"{middle.loss:.3f}", _gap(middle, reference), epochs])
            reference = middle
    return rows


def _gap(found: Measured, reference: Measured | None) -> str:
    if reference is None or reference is found:
        return ""
    (interval,) = gaps([_scored_rows(reference), _scored_rows(found)], LOSS)
    return f"{interval.mean:+.3f} ({interval.low:+.3f} to {interval.high:+.3f})"


def _row(found: Measured, results: Results) -> list[str]:
    gap = _gap(found, results.get((found.task, "grid")))
    costs = [
        f"{found.epochs:.1f}",
        f"{found.evaluation_epochs / found.epochs:.0%}",
        f"{found.wall_epochs:.1f}",
    ]
    winner = ", ".join(f"{value:g}" for value in found.winner.values())
    return [found.task, found.contender, f"{found.loss:.3f}", gap, *costs, winner]


def _scored_rows(found: Measured) -> pa.Table:
    return pa.table({"prompt": [""] * len(found.nll), "nll": found.nll, "tokens": found.tokens})


def _table(headings: str, rows: list[list[str]]) -> str:
    rule = "|---" * (headings.count("|") + 1) + "|"
    return "\n".join([f"| {headings} |", rule, *(f"| {' | '.join(row)} |" for row in rows)])
