"""Which differences between trials are noise: a paired bootstrap over the held-out rows."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from orchestrator.results import Gap, Run
from workers.checkpoint import SCORED_ROWS
from workers.data.shards import read_table
from workers.spec import LOSS
from workers.storage import Folder

_RESAMPLES = 2000
_CELLS_AT_ONCE = 2**22


def with_gaps(run: Run) -> Run:
    """Adds each finished trial's gap to the winner, and the smallest trial that is tied with it."""
    best = run.best
    folders = {trial.id: Folder(run.path) / "trials" / trial.id for trial in run.trials}
    scored = {id_ for id_, folder in folders.items() if folder.has(SCORED_ROWS)}  # some may have been deleted
    if best is None or best.id not in scored:
        return run
    others = [trial for trial in run.trials if trial.status == "finished" and trial.id in scored - {best.id}]
    found = gaps([read_table(folders[trial.id], SCORED_ROWS) for trial in (best, *others)], run.metric)
    by_id = {trial.id: gap for trial, gap in zip(others, found, strict=False)}
    trials = [replace(trial, gap=by_id.get(trial.id)) for trial in run.trials]
    tied = [trial for trial in replace(run, trials=trials).ranked() if trial.gap and trial.gap.tied]
    smallest = min([best, *tied], key=lambda trial: trial.parameters or 0)
    return replace(run, trials=trials, smallest_tied=smallest)


def gaps(tables: list[pa.Table], metric: str) -> list[Gap]:
    """For each table after the first, its score minus the first's. Empty if there is nothing to resample.

    Rows with one prompt rise and fall together, so they are drawn together.
    """
    prompts = tables[0]["prompt"].to_pylist()
    units: dict[str | int, int] = {}
    unit = [units.setdefault(prompt or row, len(units)) for row, prompt in enumerate(prompts)]
    if len(units) < 2 or len(tables) < 2:
        return []
    # A score is a total over a total: of tokens for the loss, and of rows for a task metric.
    totals = np.stack(
        [np.bincount(unit, t["nll" if metric == LOSS else metric].to_numpy()) for t in tables], 1
    )
    sizes = np.bincount(unit, tables[0]["tokens"].to_numpy() if metric == LOSS else None)
    differences = totals[:, 1:] - totals[:, :1]

    random, resampled = np.random.RandomState(0), []
    at_once = max(1, _CELLS_AT_ONCE // len(units))
    for start in range(0, _RESAMPLES, at_once):
        counts = random.multinomial(
            len(units), np.full(len(units), 1 / len(units)), min(at_once, _RESAMPLES - start)
        )
        resampled.append(counts @ differences / (counts @ sizes)[:, None])
    lows, highs = np.percentile(np.concatenate(resampled), [2.5, 97.5], axis=0).tolist()
    means = (differences.sum(0) / sizes.sum()).tolist()
    return [
        Gap(mean, low, high, low <= 0 <= high) for mean, low, high in zip(means, lows, highs, strict=True)
    ]
