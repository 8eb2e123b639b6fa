"""`eval`: the tuned model, its base and any starting adapter on the same rows, with a paired bootstrap."""

import gc
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.labels import unknown_labels_note
from orchestrator.inference.eval_data import open_eval_data
from orchestrator.inference.eval_sets import SetScores
from orchestrator.inference.model_source import ModelSource, Overrides
from orchestrator.inference.reports.base import Interval
from orchestrator.inference.reports.evaluation import Evaluation, Score
from orchestrator.inference.scored_rows import write_scored_rows
from orchestrator.inference.scoring import RowScorer, interval
from orchestrator.reporting.classes import classification_of
from orchestrator.reporting.few_rows import distinct_prompts
from orchestrator.sweep.bootstrap import Floats, bootstrap
from workers.generation.metric_set import MetricSet
from workers.model import precision
from workers.model.load import choose_dtype
from workers.runtime.in_process import local_device
from workers.sections import LOSS
from workers.spec import Spec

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
    source: ModelSource,
    spec: Spec,
    data: Any,
    max_rows: int | None,
    overrides: Mapping[str, Any],
    output: Path | None = None,
) -> Evaluation:
    MetricSet(spec.metrics)  # so that a faulty metric is reported before any model loads
    # The first is the model before training, which is the reference model of the others.
    candidates = {"start": source.start_spec(overrides), "base": source.base_spec(overrides), "tuned": spec}
    models = {name: model_spec for name, model_spec in candidates.items() if model_spec}
    local_device(spec.compute)  # and likewise a missing GPU
    reference = next(name for name in (*models, None) if name != "tuned")
    sets = SetScores(source, data is None, max_rows)
    with open_eval_data(source, spec, data, max_rows) as (eval_data, rows):
        scorer = RowScorer(spec, eval_data, source.saved.labels, with_answers=output is not None)
        tables = {}
        for name, model in models.items():
            score_sets = partial(sets.add, name, longest=eval_data.longest)
            tables[name] = scorer.score(f"the {name} model", model, name == reference, score_sets)
        if output:
            is_in_memory = not (data is None or isinstance(data, str | os.PathLike))
            write_scored_rows(output, eval_data, spec, tables, rows.source if is_in_memory else None)
    scores = {LOSS: _score(tables, LOSS)} if spec.task_definition.has_eval_loss else {}
    if "nll" in tables["tuned"].column_names:
        scores["perplexity"] = _score(tables, LOSS, lambda loss: np.exp(np.minimum(loss, MAX_LOSS)))
    scores |= {name: _score(tables, name) for name in spec.score_names if name != LOSS}
    scores |= {name: _score(of_set, LOSS) for name, of_set in sets.tables.items()}
    began_from = source.origin.spec.model.adapter if source.origin else None
    classes, notes = None, sets.notes
    if spec.dataset_type.has_labels:
        labels, references = source.saved.labels, tables["tuned"]["reference"].to_pylist()
        classes = classification_of(tables["tuned"], labels)
        notes = [*filter(None, [unknown_labels_note("The model", labels, references)]), *notes]
    missing_start = None if "start" in models else began_from
    return Evaluation(
        source.name, rows, scores, missing_start, classes, notes, str(output) if output else None
    )


def _score(tables: dict[str, pa.Table], metric: str, scale: Callable[[Floats], Floats] = np.asarray) -> Score:
    """Scores each model, and the tuned one's change from the others. Row 0 is the point estimate."""
    scores = scale(bootstrap(list(tables.values()), metric))
    columns = dict(zip(tables, scores.T, strict=True))
    prompts = distinct_prompts(tables["tuned"], metric)

    def with_change(name: str) -> tuple[Interval | None, Interval | None]:
        if name not in columns:
            return None, None
        return interval(columns[name], prompts), interval(columns["tuned"] - columns[name], prompts)

    return Score(interval(columns["tuned"], prompts), *with_change("base"), *with_change("start"))
