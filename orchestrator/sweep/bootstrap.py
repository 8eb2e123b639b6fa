"""Which differences between trials are noise: a paired bootstrap over the held-out rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.run_folder.result import RunResult, ScoreDifference
from workers.contract.checkpoint import EARLIER_MESSAGES, SCORED_ROWS, score_columns
from workers.contract.eval_sets import scored_rows_file
from workers.data.shards import read_table
from workers.metrics.classification import MACRO_F1, weighted_macro_f1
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
    if len(tables) < 2 or len(differences := bootstrap(tables, metric, as_gaps=True)) < 2:
        return []
    lows, highs = np.percentile(differences[1:], INTERVAL, axis=0).tolist()
    intervals = zip(differences[0].tolist(), lows, highs, strict=True)
    return [ScoreDifference(mean, low, high, low <= 0 <= high) for mean, low, high in intervals]


def bootstrap(tables: list[pa.Table], metric: str, as_gaps: bool = False) -> Floats:
    """Scores each table, and then each resample of its rows, as (1 + resamples, tables).

    Rows with the same prompt are correlated, so they are resampled as one unit. One unit has no resamples.
    With `as_gaps`, the columns are the later tables' scores minus the first's.
    """
    is_mean = metric != MACRO_F1 or metric in tables[0].column_names
    total, size = score_columns(tables[0].column_names, metric) if is_mean else ("answer", None)
    tables = [table.filter(table[total].is_valid()) for table in tables]  # a cut prompt has no metrics
    unit = resampling_units(tables[0])
    units = len(set(unit))
    if not is_mean:
        scores = _macro_f1s(tables, unit, units)
        return scores[:, 1:] - scores[:, :1] if as_gaps else scores
    totals = np.stack([np.bincount(unit, table[total].to_numpy()) for table in tables], 1)
    totals = totals[:, 1:] - totals[:, :1] if as_gaps else totals  # first, so that equal rows cancel exactly
    sizes = np.bincount(unit, tables[0][size].to_numpy() if size else None)
    resamples = (drawn @ totals / (drawn @ sizes)[:, None] for drawn in _draws(units))
    return np.vstack([totals.sum(0) / sizes.sum(), *resamples])


def resampling_units(table: pa.Table) -> list[int]:
    """Numbers each row by its prompt and the messages before it, in order of appearance.

    A row with no prompt is a unit by itself.
    """
    units: dict[tuple[str, ...] | int, int] = {}
    texts = [table[name].to_pylist() for name in ("prompt", EARLIER_MESSAGES) if name in table.column_names]
    keys = (key if any(key) else row for row, key in enumerate(zip(*texts, strict=True)))
    return [units.setdefault(key, len(units)) for key in keys]


def _macro_f1s(tables: list[pa.Table], unit: list[int], units: int) -> Floats:
    """Centres the resamples on the estimate. They repeat some of a small class's rows, and so score low."""
    labels = [(table["reference"].to_pylist(), table["answer"].to_pylist()) for table in tables]
    draws = chain([np.ones((1, units))], _draws(units))
    parts = [[weighted_macro_f1(*pair, drawn[:, unit]) for pair in labels] for drawn in draws]
    scores: Floats = np.concatenate(parts, 1).T
    if len(scores) > 1:
        scores[1:] += scores[0] - scores[1:].mean(0)
    return scores.clip(0, 1)


def _draws(units: int) -> Iterator[Floats]:
    """Yields how often each unit is drawn, as (resamples, units)."""
    random, at_once = np.random.RandomState(0), max(1, _CELLS_AT_ONCE // units)
    for start in range(0, _RESAMPLES if units > 1 else 0, at_once):
        yield random.multinomial(units, np.full(units, 1 / units), min(at_once, _RESAMPLES - start))
