"""`eval`: the tuned model, its base and any starting adapter on the same rows, with a paired bootstrap."""

import gc
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orchestrator.inference.eval_data import open_eval_data
from orchestrator.inference.model_source import ModelSource, Overrides
from orchestrator.inference.reports.base import Interval
from orchestrator.inference.reports.evaluation import Evaluation, Score
from orchestrator.reporting.classes import classification_of
from orchestrator.sweep.bootstrap import INTERVAL, Floats, bootstrap
from workers.errors import RunError
from workers.generation.generator import Generator
from workers.generation.metric_set import MetricSet
from workers.model import precision
from workers.model.load import choose_dtype
from workers.model.placement import spreading
from workers.objectives import make_objective
from workers.objectives.reference import ReferenceModel, open_split
from workers.runtime.in_process import in_process_runner, local_device
from workers.sections import LOSS
from workers.spec import Spec
from workers.training.evaluate import Evaluator

MAX_LOSS = 700  # whose exponential a float still holds
T = TypeVar("T")


def with_fp32_fallback(spec: Spec, overrides: Overrides, work: Callable[[Spec, Overrides], T]) -> T:
    """Does all the work again if fp16 overflows, so that the precision is no part of a comparison."""
    try:
        return work(spec, overrides)
    except precision.NotFinite:
        if not precision.has_fallback(spec.model.dtype, choose_dtype(spec.model, local_device(spec.compute))):
            raise
    print(precision.FALLBACK_NOTE, file=sys.stderr)  # outside the handler, whose traceback holds the model
    gc.collect()
    in_fp32 = {"model.dtype": "fp32"}
    return work(spec.with_params(in_fp32), {**overrides, **in_fp32})


def compare_with_base(
    source: ModelSource, spec: Spec, data: Any, max_rows: int | None, overrides: Mapping[str, Any]
) -> Evaluation:
    MetricSet(spec.metrics)  # so that a faulty metric is reported before any model loads
    # The first is the model before training, which is the reference model of the others.
    candidates = {"start": source.start_spec(overrides), "base": source.base_spec(overrides), "tuned": spec}
    models = {name: model_spec for name, model_spec in candidates.items() if model_spec}
    device = local_device(spec.compute)
    with open_eval_data(source, spec, data, max_rows) as (eval_data, rows):
        reader = open_split(spec.task_definition, eval_data.split, eval_data.split.folder / "reference")

        def score_rows(name: str) -> pa.Table:
            is_reference = name != "tuned" and name == next(iter(models))
            gc.collect()  # the last model's hooks hold it in a cycle
            generator = Generator(eval_data.with_vision(spec), labels=source.saved.labels)
            model_spec = eval_data.with_vision(models[name])
            with spreading(device):
                runner = in_process_runner(model_spec, eval_data.longest, generator.image_processor)
            objective = make_objective(spec, generator, is_baseline=is_reference)
            if is_reference:
                objective.setup(ReferenceModel(runner.ranks, {reader: range(reader.rows)}, lambda: runner))
            scores, table = Evaluator(spec, reader, generator).evaluate(runner, objective)
            if scores[LOSS] is None:
                raise RunError(f"The {name} model's loss is not finite. Try model.dtype=fp32.")
            return table

        tables = {name: score_rows(name) for name in models}
    scores = {LOSS: _score(tables, LOSS)} if spec.task_definition.has_eval_loss else {}
    if "nll" in tables["tuned"].column_names:
        scores["perplexity"] = _score(tables, LOSS, lambda loss: np.exp(np.minimum(loss, MAX_LOSS)))
    scores |= {name: _score(tables, name) for name in spec.score_names if name != LOSS}
    began_from = source.origin.spec.model.adapter if source.origin else None
    classes = (
        classification_of(tables["tuned"], source.saved.labels) if spec.dataset_type.has_labels else None
    )
    return Evaluation(source.name, rows, scores, None if "start" in models else began_from, classes)


def _score(tables: dict[str, pa.Table], metric: str, scale: Callable[[Floats], Floats] = np.asarray) -> Score:
    """Scores each model, and the tuned one's change from the others. Row 0 is the point estimate."""
    scores = scale(bootstrap(list(tables.values()), metric))
    columns = dict(zip(tables, scores.T, strict=True))

    def interval(column: Floats) -> Interval:
        low, high = np.percentile(column[1:], INTERVAL).tolist() if len(column) > 1 else (None, None)
        return Interval(float(column[0]), low, high)

    def with_change(name: str) -> tuple[Interval | None, Interval | None]:
        if name not in columns:
            return None, None
        return interval(columns[name]), interval(columns["tuned"] - columns[name])

    return Score(interval(columns["tuned"]), *with_change("base"), *with_change("start"))
