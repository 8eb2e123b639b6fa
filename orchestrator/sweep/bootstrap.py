"""Which differences between trials are noise: a paired bootstrap over the held-out rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.run_folder.result import RunResult, ScoreDifference
from workers.contract.checkpoint import SCORED_ROWS, score_columns
from workers.contract.eval_sets import scored_rows_file
from workers.data.shards import read_table
from workers.sections import LOSS
from workers.sections.eval_sets import loss_name
from workers.storage import Folder

Floats = NDArray[Any]

INTERVAL = [2.5, 97.5]  # percentiles
_RESAMPLES = 2000
_CELLS_AT_ONCE = 2**22


def with_gaps(run: RunResult) -> RunResult:
    """Adds each finished trial's gap to the winner, and the smallest trial that is tied with it."""
    best = run.best
    of_sets = {loss_name(name): (scored_rows_file(name), LOSS) for name in run.sets}
    file, metric = of_sets.get(run.metric, (SCORED_ROWS, run.metric))
    folders = {trial.id: Folder(run.path) / "trials" / trial.id for trial in run.trials}
    scored = {id_ for id_, folder in folders.items() if folder.has(file)}  # some may have been deleted
    if best is None or best.id not in scored:
        return run
    whole = [trial for trial in run.trials if trial.status == "finished" and not trial.cut_short]
    others = [trial for trial in whole if trial.id in scored - {best.id}]
    found = gaps([read_table(folders[trial.id], file) for trial in (best, *others)], metric)
    by_id = {trial.id: gap for trial, gap in zip(others, found, strict=False)}
    trials = [replace(trial, gap=by_id.get(trial.id)) for trial in run.trials]
    tied = [trial for trial in replace(run, trials=trials).ranked() if trial.gap and trial.gap.tied]
    smallest = min([best, *tied], key=lambda trial: trial.parameters or 0)
    return replace(run, trials=trials, smallest_tied=smallest)


def gaps(tables: list[pa.Table], metric: str) -> list[ScoreDifference]:
    """Returns each later table's score minus the first's. Empty if there is nothing to resample."""
    totals, sizes = unit_totals(tables, metric)
    if len(sizes) < 2 or len(tables) < 2:
        return []
    differences = totals[:, 1:] - totals[:, :1]
    lows, highs = np.percentile(resampled(differences, sizes), INTERVAL, axis=0).tolist()
    means = (differences.sum(0) / sizes.sum()).tolist()
    intervals = zip(means, lows, highs, strict=True)
    return [ScoreDifference(mean, low, high, low <= 0 <= high) for mean, low, high in intervals]


def unit_totals(tables: list[pa.Table], metric: str) -> tuple[Floats, Floats]:
    """Sums a score's numerator, as (units, tables), and its denominator: tokens for a loss, else rows.

    Rows with the same prompt are correlated, so they are resampled as one unit.
    """
    total, size = score_columns(tables[0].column_names, metric)
    tables = [table.filter(table[total].is_valid()) for table in tables]  # a cut prompt has no metrics
    prompts = tables[0]["prompt"].to_pylist()
    units: dict[str | int, int] = {}
    unit = [units.setdefault(prompt or row, len(units)) for row, prompt in enumerate(prompts)]
    totals = np.stack([np.bincount(unit, table[total].to_numpy()) for table in tables], 1)
    return totals, np.bincount(unit, tables[0][size].to_numpy() if size else None)


def resampled(totals: Floats, sizes: Floats) -> Floats:
    """Returns each column's score in each bootstrap resample of the units, as (resamples, columns)."""
    random, count = np.random.RandomState(0), len(sizes)
    scores = []
    at_once = max(1, _CELLS_AT_ONCE // count)
    for start in range(0, _RESAMPLES, at_once):
        drawn = random.multinomial(count, np.full(count, 1 / count), min(at_once, _RESAMPLES - start))
        scores.append(drawn @ totals / (drawn @ sizes)[:, None])
    return np.concatenate(scores)
