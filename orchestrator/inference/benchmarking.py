"""`benchmark`: perplexity, throughput and peak memory, by the same code that trains."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import psutil
import torch

from orchestrator.inference.eval_data import open_eval_data
from orchestrator.inference.evaluation import MAX_LOSS
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.reports.benchmark import Benchmark
from orchestrator.text import counted
from workers.data.example import Example, TokenSequence
from workers.errors import InputError, RunError, is_out_of_memory
from workers.generation.decoding import generate
from workers.generation.generator import Generator
from workers.model.load import DTYPES
from workers.model.pretrained import context_length, load_config
from workers.objectives import Objective, make_objective
from workers.runtime.in_process import in_process_runner
from workers.spec import Spec
from workers.step.agreement import random_rows
from workers.step.runner import StepRunner
from workers.tasks import DEFAULT_TASK

DEFAULT_LENGTH = 128
_REPEATS = 3


def measure(
    source: ModelSource,
    spec: Spec,
    measures: list[str],
    batch_size: int,
    given_length: int | None,
    data: Any,
    max_rows: int | None,
    overrides: Mapping[str, Any],
) -> Benchmark:
    context = context_length(load_config(spec.model)) or math.inf
    length = given_length or int(min(DEFAULT_LENGTH, context))
    if length > context:
        raise InputError(f"length is {length:,}, but the model's context is {context:,}. Lower it.")
    if given_length and "data.overlong" not in overrides and not spec.dataset_type.joins_documents:
        limit = max(length, spec.data.max_length)
        spec = spec.with_params({"data.overlong": "truncate", "data.max_length": limit})
    with ExitStack() as stack:
        eval_data, rows, longest = None, None, length
        if "perplexity" in measures:
            opened = open_eval_data(source, spec, data, max_rows, given_length, only_chosen=True)
            eval_data, rows = stack.enter_context(opened)
            spec = eval_data.with_vision(spec)
            longest = max(length, eval_data.longest)
        # Whatever the model was trained for, it is timed on plain cross-entropy.
        spec = spec.with_params({"eval.metrics": [], "task": DEFAULT_TASK.name, "objective": {}})
        generator = Generator(spec)
        runner = in_process_runner(spec, longest, generator.image_processor)
        fields = _speeds(runner, make_objective(spec, generator), measures, batch_size, length)
        if eval_data:
            positions = range(eval_data.reader.rows)
            batches = (eval_data.reader.take(positions[i : i + batch_size]) for i in positions[::batch_size])
            loss = math.fsum(nll for batch in batches for nll in runner.nll(batch)) / eval_data.tokens
            if not math.isfinite(loss):
                raise RunError("The model's loss is not finite. Try model.dtype=fp32.")
            fields |= {"loss": loss, "perplexity": math.exp(min(loss, MAX_LOSS))}
    on_gpu = runner.engine.device.type == "cuda"
    device = torch.cuda.get_device_name() if on_gpu else counted(torch.get_num_threads(), "CPU")
    dtype = next(name for name in DTYPES if DTYPES[name] == runner.engine.dtype)
    precision = f"{dtype}+{spec.model.quantization}" if spec.model.quantization else dtype
    return Benchmark(source.name, device, precision, batch_size, length, data=rows, **fields)


def _speeds(
    runner: StepRunner, objective: Objective, measures: list[str], size: int, length: int
) -> dict[str, Any]:
    """Times generation first, since a process keeps much of the memory that training frees."""
    engine, new_tokens = runner.engine, length // 2
    rows = random_rows(engine, size, length)  # which share no prefix
    examples = [Example((TokenSequence.of(row, [1.0] * length),)) for row in rows]

    def complete() -> None:
        prompts = [row[:-new_tokens] for row in rows]
        with engine.evaluating():
            generate(engine.model, prompts, [0], new_tokens, engine.device, min_new_tokens=new_tokens)

    def step() -> None:
        runner.train(objective.prepare_batch(examples, runner, 0), lr=0.0, seed=0)  # no weight changes

    fields: dict[str, Any] = {}
    for name, work, row_tokens in ("generation", complete, new_tokens), ("training", step, length):
        if name in measures or "memory" in measures:
            seconds, peak_bytes = _timed(work, engine.device, _REPEATS if name in measures else 1)
            fields[f"{name}_tokens_per_second"] = size * row_tokens / seconds if name in measures else None
            fields[f"{name}_peak_bytes"] = peak_bytes if "memory" in measures else None
    return fields


def _timed(work: Callable[[], None], device: torch.device, repeats: int) -> tuple[float, int]:
    """Returns the median seconds after one warm-up pass, and the peak memory in bytes."""
    on_gpu = device.type == "cuda"
    process, done = psutil.Process(), threading.Event()
    rss, seconds = [process.memory_info().rss], []

    def watch() -> None:
        while not done.wait(0.01):
            rss.append(process.memory_info().rss)

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    try:
        for _ in range(1 + repeats):
            started = time.perf_counter()
            work()
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError("There is not enough memory. Lower the batch size or the length.") from None
        raise
    finally:
        done.set()
    return sorted(seconds[1:])[repeats // 2], torch.cuda.max_memory_allocated() if on_gpu else max(rss)
