"""`eval`: the tuned model and its base on the same rows, with a paired bootstrap."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.inference.eval_data import open_eval_data
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.reports import Evaluation, Interval, Score
from orchestrator.sweep.bootstrap import INTERVAL, Floats, resampled, unit_totals
from workers.errors import RunError
from workers.generation.generator import Generator
from workers.generation.metric_set import MetricSet
from workers.objectives import make_objective
from workers.objectives.reference import ReferenceModel, open_split
from workers.runtime.in_process import in_process_runner
from workers.sections import LOSS
from workers.spec import Spec
from workers.training.evaluate import Evaluator

MAX_LOSS = 700  # whose exponential a float still holds


def compare_with_base(
    source: ModelSource, spec: Spec, data: Any, max_rows: int | None, overrides: Mapping[str, Any]
) -> Evaluation:
    MetricSet(spec.metrics)  # so that a faulty metric is reported before any model loads
    with open_eval_data(source, spec, data, max_rows) as (eval_data, rows):
        reader = open_split(spec.task_definition, eval_data.split, eval_data.split.folder / "reference")

        def score_rows(model_spec: Spec, is_base: bool) -> pa.Table:
            gc.collect()  # the last model's hooks hold it in a cycle
            generator = Generator(eval_data.with_vision(spec))
            model_spec = eval_data.with_vision(model_spec)
            runner = in_process_runner(model_spec, eval_data.longest, generator.image_processor)
            objective = make_objective(spec, generator, is_baseline=is_base)
            if is_base:  # which is also the tuned model's reference model
                objective.setup(ReferenceModel(runner.ranks, {reader: range(reader.rows)}, lambda: runner))
            scores, table = Evaluator(spec, reader, generator).evaluate(runner, objective)
            if scores[LOSS] is None:
                name = "base" if is_base else "tuned"
                raise RunError(f"The {name} model's loss is not finite. Try model.dtype=fp32.")
            return table

        tables = [score_rows(base, is_base=True)] if (base := source.base_spec(overrides)) else []
        tables.insert(0, score_rows(spec, is_base=False))
    scores = {LOSS: _score(tables, LOSS)} if spec.task_definition.has_eval_loss else {}
    if "nll" in tables[0].column_names:
        scores["perplexity"] = _score(tables, LOSS, lambda loss: np.exp(np.minimum(loss, MAX_LOSS)))
    scores |= {name: _score(tables, name) for name in spec.score_names if name != LOSS}
    return Evaluation(source.name, rows, scores)


def _score(tables: list[pa.Table], metric: str, scale: Callable[[Floats], Floats] = np.asarray) -> Score:
    """Scores the tuned model, and the base if there is a second table. Row 0 is the point estimate."""
    totals, sizes = unit_totals(tables, metric)
    scores = scale(np.vstack([totals.sum(0) / sizes.sum(), resampled(totals, sizes)]))

    def interval(column: Floats) -> Interval:
        low, high = np.percentile(column[1:], INTERVAL).tolist() if len(sizes) > 1 else (None, None)
        return Interval(float(column[0]), low, high)

    if len(tables) == 1:
        return Score(interval(scores[:, 0]), None, None)
    return Score(interval(scores[:, 0]), interval(scores[:, 1]), interval(scores[:, 0] - scores[:, 1]))
