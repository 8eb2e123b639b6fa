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
from workers.answering import Answerer
from workers.data.shards import SplitReader
from workers.errors import RunError
from workers.evaluate import Evaluator
from workers.judge import Judge
from workers.objectives import OBJECTIVES, Means
from workers.objectives.reference import ReferenceReader
from workers.spec import LOSS, Spec

MOST_LOSS = 700  # whose exponential a float still holds


def compare_with_base(
    subject: Subject, spec: Spec, data: Any, most: int | None, overrides: Mapping[str, Any]
) -> Evaluation:
    Judge(spec.metrics)
    with scored_rows(subject, spec, data, most) as (scored, rows):
        base, reader = subject.base(overrides), scored.reader
        tuned_reader = (
            ReferenceReader(scored.split, scored.split.folder / "reference") if spec.task == "dpo" else reader
        )
        tables = [_rows_scored("base", base, spec, scored, reader, tuned_reader)] if base else []
        tables.insert(0, _rows_scored("tuned", spec, spec, scored, tuned_reader))
    scores = {LOSS: _score(tables, LOSS)} if spec.task != "grpo" else {}
    if "nll" in tables[0].column_names:
        scores["perplexity"] = _score(tables, LOSS, lambda loss: np.exp(np.minimum(loss, MOST_LOSS)))
    return Evaluation(
        subject.name, rows, scores | {name: _score(tables, name) for name in spec.score_names[1:]}
    )


def _rows_scored(
    name: str,
    model: Spec,
    spec: Spec,
    scored: Scored,
    reader: SplitReader,
    following: SplitReader | None = None,
) -> pa.Table:
    """`following` is the tuned model's reader, which may want this model's scores as its reference."""
    gc.collect()  # the last model's hooks hold it in a cycle
    answerer = Answerer(scored.fitted(spec))
    stepper = lone_stepper(scored.fitted(model), scored.longest, answerer.viewer)
    if isinstance(following, ReferenceReader):
        following.score(stepper, list(range(following.rows)))
    objective = OBJECTIVES[spec.task](Means(spec.objective, answerer))
    scores, table = Evaluator(spec, reader, answerer).evaluate(stepper, objective)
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
