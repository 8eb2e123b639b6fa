"""`compare`: two models on rows that neither was trained on, paired row by row."""

import os
from collections.abc import Mapping
from typing import Any

from orchestrator.inference.model_source import ModelSource, Overrides, RunLike, open_source
from orchestrator.inference.reports.comparison import Comparison
from orchestrator.inference.table_files import check_output
from workers.errors import InputError
from workers.spec import Spec


def compare_runs(
    a: RunLike,
    b: RunLike,
    *,
    data: Any = None,
    rows: int | None = None,
    metric: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Comparison:
    """Scores two models on the held-out rows of either, or on `data`, without any that either trained on.

    `metric` decides the verdict; by default it is the score that ranked the runs' trials. `output` is a new
    file for all the rows. The other arguments are as for `evaluate`, and hold for both models.
    """
    if rows is not None and not (type(rows) is int and rows > 0):
        raise InputError(f"rows is {rows!r}. Give a whole number above 0.")
    target = None if output is None else check_output(output)
    with open_source(a, trust_remote_code) as first, open_source(b, trust_remote_code) as second:
        specs = [_spec_beside(*pair, data, overrides or {}) for pair in ((first, second), (second, first))]
        if data is None and not (first.has_held_out_rows or second.has_held_out_rows):
            raise InputError(
                f"Neither {first.name} nor {second.name} has held-out rows. Name a file with --data."
            )
        from orchestrator.inference.comparison.comparing import compare_sources

        return compare_sources([first, second], specs, data, rows, metric, target, overrides or {})


def _spec_beside(source: ModelSource, other: ModelSource, data: Any, overrides: Overrides) -> Spec:
    """A classifier refuses `eval.generation`, so beside a model that generates, that is the other's alone."""
    if source.saved.labels and not other.saved.labels and "task" not in overrides:
        overrides = {key: value for key, value in overrides.items() if not key.startswith("eval.generation")}
    return source.eval_spec(data, overrides, with_answers=True)
