"""The results as Markdown tables."""

from statistics import median

import pyarrow as pa

from benchmarks.search.contenders import Measured
from benchmarks.search.tasks import TASKS
from orchestrator.sweep.bootstrap import gaps
from workers.sections import LOSS

Results = dict[tuple[str, str], Measured]  # by task and contender

_SHOWN = ("grid", "first-release", "plain", "sweep-seed0")


def report(results: Results) -> str:
    headings = "Task | Contender | Loss | Gap to the grid | Epochs | Evaluation | Wall | Rank, rate, steps"
    rows = [
        _row(results[task, name], results) for task in TASKS for name in _SHOWN if (task, name) in results
    ]
    seeds = []
    for task in TASKS:
        for name in ("sweep", "tpe"):
            runs = [found for (of, run), found in results.items() if of == task and run.startswith(name)]
            if TASKS[task].against_tpe and runs:
                losses = [run.loss for run in sorted(runs, key=lambda run: run.contender)]
                cells = [task, name, ", ".join(f"{loss:.3f}" for loss in losses), f"{median(losses):.3f}"]
                seeds.append([*cells, f"{median(run.epochs for run in runs):.1f}"])
    return f"{_table(headings, rows)}\n\n{_table('Task | Search | Loss by seed | Median | Epochs', seeds)}"


def _row(found: Measured, results: Results) -> list[str]:
    gap = ""
    if (grid := results.get((found.task, "grid"))) and grid is not found:
        (interval,) = gaps([_scored_rows(grid), _scored_rows(found)], LOSS)
        gap = f"{interval.mean:+.3f} ({interval.low:+.3f} to {interval.high:+.3f})"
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
