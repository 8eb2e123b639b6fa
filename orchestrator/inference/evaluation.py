"""`eval`: the tuned model and its base on the same rows, with a paired bootstrap."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.inference.eval_data import Scored, scored_rows
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.reports import Evaluation, Interval, Score
from orchestrator.sweep.bootstrap import INTERVAL, Floats, resampled, unit_totals
from workers.data.shards import SplitReader
from workers.errors import RunError
from workers.generation.generator import Generator
from workers.generation.metric_set import MetricSet
from workers.objectives import ObjectiveContext, make_objective
from workers.objectives.reference import ReferenceReader
from workers.runtime.in_process import in_process_runner
from workers.sections import LOSS
from workers.spec import Spec
from workers.training.evaluate import Evaluator

MOST_LOSS = 700  # whose exponential a float still holds


def compare_with_base(
    subject: ModelSource, spec: Spec, data: Any, most: int | None, overrides: Mapping[str, Any]
) -> Evaluation:
    MetricSet(spec.metrics)
    with scored_rows(subject, spec, data, most) as (scored, rows):
        base, reader = subject.base(overrides), scored.reader
        tuned_reader = (
            ReferenceReader(scored.split, scored.split.folder / "reference")
            if spec.task_definition.precomputes_reference
            else reader
        )
        tables = [_rows_scored("base", base, spec, scored, reader, tuned_reader)] if base else []
        tables.insert(0, _rows_scored("tuned", spec, spec, scored, tuned_reader))
    scores = {LOSS: _score(tables, LOSS)} if spec.task_definition.has_eval_loss else {}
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
    generator = Generator(scored.fitted(spec))
    runner = in_process_runner(scored.fitted(model), scored.longest, generator.image_processor)
    if isinstance(following, ReferenceReader):
        following.score(runner, list(range(following.rows)))
    objective = make_objective(spec.task_definition, ObjectiveContext(spec.objective, generator))
    scores, table = Evaluator(spec, reader, generator).evaluate(runner, objective)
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
