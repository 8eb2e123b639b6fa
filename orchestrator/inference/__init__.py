"""Using what a run made. Each function checks its arguments first, and only then loads a heavy library.

`run` is a `Run`, a run's folder or name, an adapter or model folder, or a Hub id. `trust_remote_code` lets a
model's own code run; a run that was trained with it needs no telling.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.inference.model_source import ModelSource, RunLike, opened
from orchestrator.inference.reports import Benchmark, Evaluation, Export
from orchestrator.run_folder.folder import expanded
from workers.errors import InputError, nearest

if TYPE_CHECKING:
    from orchestrator.inference.tuned_model import TunedModel

MEASURES = ("perplexity", "training", "generation", "memory")
DTYPES = ("fp32", "bf16", "fp16")


def evaluate(
    run: RunLike,
    *,
    data: Any = None,
    rows: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Scores the tuned model against its base, on the run's held-out rows or on `data`.

    `data` is a path or URI, or rows in memory as for `run`. `rows` takes a seeded sample. `overrides` has
    dotted keys, such as `data.columns` and `eval.metrics`.
    """
    _check_counts(rows=rows)
    with opened(run, trust_remote_code) as subject:
        spec = subject.for_scoring(data, overrides or {})
        from orchestrator.inference.evaluation import compare_with_base

        return compare_with_base(subject, spec, data, rows, overrides or {})


def open_model(run: RunLike, *, trust_remote_code: bool = False) -> "TunedModel":
    """Loads the model in this process, to be asked with its `generate`."""
    with opened(run, trust_remote_code) as subject:
        from orchestrator.inference.tuned_model import TunedModel

        return TunedModel(subject)


def benchmark(
    run: RunLike,
    *,
    only: Iterable[str] | None = None,
    batch_size: int = 4,
    length: int | None = None,
    data: Any = None,
    rows: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Benchmark:
    """Measures `perplexity`, `training`, `generation` and `memory`, or those in `only`.

    `length` is the tokens in a sequence, 128 by default. If it is given, longer rows are cut to it for the
    perplexity, and counted. `data`, `rows` and `overrides` are as for `evaluate`.
    """
    _check_counts(batch_size=batch_size, rows=rows)
    if length is not None and not (type(length) is int and length >= 2):
        raise InputError(f"length is {length!r}. Give a whole number, 2 or more.")
    measures = [only] if isinstance(only, str) else list(only or MEASURES)
    if unknown := [name for name in measures if name not in MEASURES]:
        fix = nearest(unknown[0], MEASURES) or f"any of {', '.join(MEASURES)}"
        raise InputError(f'only has "{unknown[0]}", which is not measured. Use {fix}.')
    if "perplexity" not in measures and (data is not None or rows):
        raise InputError("data and rows are for the perplexity. Measure that too, or remove them.")
    if unused := [key for key in overrides or {} if key.startswith(("eval.", "objective."))]:
        raise InputError(f"{unused[0]} has no effect on a benchmark. Remove it.")
    with opened(run, trust_remote_code) as subject:
        has_only_prompts = bool(subject.origin and subject.origin.spec.dataset_type.is_prompt_only)
        if not only and data is None and not (rows or (subject.has_held_out_rows and not has_only_prompts)):
            measures.remove("perplexity")
        if has_only_prompts and "perplexity" in measures:
            if data is None:
                raise InputError(
                    f"{subject.name} holds out only prompts. For a perplexity, name a file with --data."
                )
            overrides = {"task": "sft", **(overrides or {})}
        spec = subject.for_scoring(data, overrides or {}, "perplexity" in measures, judged=False)
        from orchestrator.inference.benchmarking import measure

        return measure(subject, spec, measures, batch_size, length, data, rows, overrides or {})


def export(
    run: RunLike,
    folder: str | os.PathLike[str],
    *,
    merge: bool = False,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Writes the adapter, or with `merge` a standalone model in `dtype` (fp32 by default), to a new folder.

    The folder appears only once its files have been loaded again and found to give the same logits.
    """
    if "://" in os.fspath(folder):
        raise InputError(f"{folder} is a URL. Export to a folder, or use push for the Hub.")
    target = Path(os.path.realpath(expanded(folder)))
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Name a new or an empty folder.")
    with opened(run, trust_remote_code) as subject:
        check_dtype(subject, merge, dtype)
        from orchestrator.inference.exporting import export_to

        return export_to(subject, target, merge, dtype or "fp32")


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (type(count) is int and count > 0):
            raise InputError(f"{name} is {count!r}. Give a whole number above 0.")


def check_dtype(subject: ModelSource, merge: bool, dtype: str | None) -> None:
    if dtype not in (None, *DTYPES):
        raise InputError(f'dtype is "{dtype}". Use one of {", ".join(DTYPES)}.')
    if dtype and subject.is_adapter and not merge:
        raise InputError(
            "dtype is for a whole model, and an adapter keeps its own. Merge it, or remove dtype."
        )
