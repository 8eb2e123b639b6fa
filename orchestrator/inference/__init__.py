"""Evaluates, benchmarks, exports and opens a trained model.

Each function checks its arguments before it imports a heavy library.
`run` is a `Run`, a run's folder or name, an adapter or model folder, or a Hub id. `trust_remote_code` lets a
model's own code run; a run that was trained with it needs no telling.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.inference.gguf.options import DEFAULT_ROWS, check_gguf_options, refuse_images
from orchestrator.inference.gguf.tools import find_tools
from orchestrator.inference.model_source import ModelSource, RunLike, open_source
from orchestrator.inference.reports.benchmark import Benchmark
from orchestrator.inference.reports.evaluation import Evaluation
from orchestrator.inference.reports.export import Export
from orchestrator.inference.table_files import check_output
from orchestrator.run_folder.folder import expanded
from workers.errors import InputError, nearest
from workers.tasks import DEFAULT_TASK

if TYPE_CHECKING:
    from orchestrator.inference.tuned_model import TunedModel

MEASURES = ("perplexity", "training", "generation", "memory")


def evaluate(
    run: RunLike,
    *,
    data: Any = None,
    rows: int | None = None,
    output: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Scores the tuned model against its base, on the run's held-out rows or on `data`.

    `data` is a path or URI, or rows in memory as for `run`. `rows` takes a seeded sample. `overrides` has
    dotted keys, such as `data.columns` and `eval.metrics`. `output` is a new file for each row's answers
    and scores.
    """
    _check_counts(rows=rows)
    target = None if output is None else check_output(output)
    with open_source(run, trust_remote_code) as source:
        spec = source.eval_spec(data, overrides or {}, with_answers=target is not None)
        _check_rows(source, data)
        from orchestrator.inference.evaluation import compare_with_base, with_fp32_fallback

        return with_fp32_fallback(
            spec,
            overrides or {},
            lambda spec, keys: compare_with_base(source, spec, data, rows, keys, target),
        )


def open_model(run: RunLike, *, trust_remote_code: bool = False) -> "TunedModel":
    """Loads the model in this process, ready to `generate`."""
    with open_source(run, trust_remote_code) as source:
        from orchestrator.inference.tuned_model import TunedModel

        return TunedModel(source, lambda: open_source(run, trust_remote_code))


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
    _check_counts(above=1, length=length)
    measures = [only] if isinstance(only, str) else list(only or MEASURES)
    if unknown := [name for name in measures if name not in MEASURES]:
        fix = nearest(unknown[0], MEASURES) or f"any of {', '.join(MEASURES)}"
        raise InputError(f'only has "{unknown[0]}", which is not measured. Use {fix}.')
    if "perplexity" not in measures and (data is not None or rows):
        raise InputError("data and rows are for the perplexity. Measure that too, or remove them.")
    if unused := [key for key in overrides or {} if key.startswith(("eval.", "objective."))]:
        raise InputError(f"{unused[0]} has no effect on a benchmark. Remove it.")
    with open_source(run, trust_remote_code) as source:
        is_prompt_only = source.origin is not None and source.origin.spec.dataset_type.is_prompt_only
        if not (only or rows) and data is None and (is_prompt_only or not source.has_held_out_rows):
            measures.remove("perplexity")
        if is_prompt_only and "perplexity" in measures:
            if data is None:
                raise InputError(f"{source.name} holds out only prompts. For a perplexity, give --data.")
            overrides = {"task": DEFAULT_TASK.name, **(overrides or {})}
        spec = source.eval_spec(data, overrides or {}, with_metrics=False)
        if "perplexity" in measures:
            _check_rows(source, data)
        from orchestrator.inference.benchmarking import measure
        from orchestrator.inference.evaluation import with_fp32_fallback

        return with_fp32_fallback(
            spec,
            overrides or {},
            lambda spec, keys: measure(source, spec, measures, batch_size, length, data, rows, keys),
        )


def export(
    run: RunLike,
    folder: str | os.PathLike[str],
    *,
    merge: bool = False,
    dtype: str | None = None,
    gguf: str | None = None,
    llama_cpp: str | os.PathLike[str] | None = None,
    data: Any = None,
    rows: int | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Writes the adapter, or with `merge` a standalone model in `dtype` (fp32 by default), to a new folder.

    The folder appears only once its files have been loaded again and found to give the same logits.

    `gguf` (f16, q8_0 or q4_k_m) writes a GGUF file and Ollama's Modelfile instead, with the tools in the
    checkout `llama_cpp` or on the PATH. The file is asked up to `rows` (100) rows, held out or of `data`.
    """
    gguf = check_gguf_options(gguf, dtype, llama_cpp, data, rows)
    if "://" in os.fspath(folder):
        raise InputError(f"{folder} is a URL. Export to a folder, or use push for the Hub.")
    target = Path(os.path.realpath(expanded(folder)))
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Name a new or an empty folder.")
    with open_source(run, trust_remote_code) as source:
        if gguf:
            refuse_images(source)
            tools = find_tools(llama_cpp, with_server=rows != 0)
            from orchestrator.inference.gguf.exporting import export_gguf

            return export_gguf(source, target, tools, gguf, data, DEFAULT_ROWS if rows is None else rows)
        check_dtype(source, merge, dtype)
        from orchestrator.inference.exporting import export_to, write_checked

        return export_to(target, lambda stage: write_checked(source, stage, merge, dtype or "fp32"))


def _check_counts(above: int = 0, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (type(count) is int and count > above):
            raise InputError(f"{name} is {count!r}. Give a whole number above {above}.")


def _check_rows(source: ModelSource, data: Any) -> None:
    if data is None and not source.has_held_out_rows:
        raise InputError(f"{source.name} has no held-out rows. Name a file with --data.")


def check_dtype(source: ModelSource, merge: bool, dtype: str | None) -> None:
    if dtype not in (None, "fp32", "bf16", "fp16"):
        raise InputError(f'dtype is "{dtype}". Use one of fp32, bf16, fp16.')
    if dtype and source.is_adapter and not merge:
        raise InputError("dtype is for a whole model, not an adapter. Merge it, or remove dtype.")
