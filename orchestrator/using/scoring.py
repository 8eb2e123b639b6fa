"""`eval`: the tuned model and its base on the same rows, with a paired bootstrap."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.sweep.noise import INTERVAL, Floats, resampled, unit_totals
from orchestrator.using.reports import Evaluation, Interval, Score
from orchestrator.using.rows import Scored, scored_rows
from orchestrator.using.subject import Subject
from workers.alone import lone_stepper
from workers.errors import RunError
from workers.evaluate import Evaluator
from workers.metrics import load_metric
from workers.spec import LOSS, Spec

MOST_LOSS = 700  # whose exponential a float still holds


def compare_with_base(
    subject: Subject, spec: Spec, data: Any, most: int | None, overrides: Mapping[str, Any]
) -> Evaluation:
    for metric in spec.eval.metrics:
        load_metric(metric.name, metric.function)
    with scored_rows(subject, spec, data, most) as (scored, rows):
        models = {"tuned": spec, "base": subject.base(overrides)}
        tables = [_rows_scored(name, model, spec, scored) for name, model in models.items() if model]
    scores = {
        LOSS: _score(tables, LOSS),
        "perplexity": _score(tables, LOSS, lambda loss: np.exp(np.minimum(loss, MOST_LOSS))),
    }
    scores |= {metric.name: _score(tables, metric.name) for metric in spec.eval.metrics}
    return Evaluation(subject.name, rows, scores)


def _rows_scored(name: str, model: Spec, spec: Spec, scored: Scored) -> pa.Table:
    gc.collect()  # the last model's hooks hold it in a cycle
    scores, table = Evaluator(spec, scored.reader).evaluate(lone_stepper(model, scored.longest))
    if scores[LOSS] is None:
        raise RunError(f"The {name} model's loss is not finite. Try model.dtype=fp32.")
    return table


def _score(tables: list[pa.Table], metric: str, scale: Callable[[Floats], Floats] = np.asarray) -> Score:
    totals, sizes = unit_totals(tables, metric)
    scores = scale(np.vstack([totals.sum(0) / sizes.sum(), resampled(totals, sizes)]))

    def interval(column: Floats) -> Interval:
        low, high = np.percentile(column[1:], INTERVAL).tolist() if len(sizes) > 1 else (None, None)
        return Interval(float(column[0]), low, high)

    if len(tables) == 1:
        return Score(interval(scores[:, 0]), None, None)
    return Score(interval(scores[:, 0]), interval(scores[:, 1]), interval(scores[:, 0] - scores[:, 1]))
