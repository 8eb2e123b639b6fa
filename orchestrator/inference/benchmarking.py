"""`benchmark`: perplexity, throughput and peak memory, by the same code that trains."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from orchestrator.inference.eval_data import Scored, scored_rows
from orchestrator.inference.evaluation import MOST_LOSS
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.reports import Benchmark
from orchestrator.text import counted
from workers.data.example import Example, TokenSequence
from workers.errors import InputError, RunError, lacks_memory
from workers.generation.generator import Generator
from workers.model.pretrained import context_length, load_config
from workers.model.processors import load_image_processor
from workers.model.standalone import generate
from workers.objectives import ObjectiveContext
from workers.objectives.cross_entropy import CrossEntropyObjective
from workers.runtime.in_process import in_process_runner
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.tasks import ObjectiveConfig

DEFAULT_LENGTH = 128
_REPEATS = 3
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class _Timing:
    seconds: float
    peak_bytes: int


def measure(
    subject: ModelSource,
    spec: Spec,
    measures: list[str],
    batch_size: int,
    given_length: int | None,
    data: Any,
    most: int | None,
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
        scored, rows = None, None
        if "perplexity" in measures:
            scored, rows = stack.enter_context(
                scored_rows(subject, spec, data, most, given_length, only_chosen=True)
            )
            spec = scored.fitted(spec)
        runner = in_process_runner(
            spec.with_params({"eval.metrics": [], "task": "sft", "objective": {}}),
            max(length, scored.longest if scored else 0),
            load_image_processor(spec.model, spec.vision),
        )
        engine = runner.engine
        device = (
            torch.cuda.get_device_name()
            if engine.device.type == "cuda"
            else counted(torch.get_num_threads(), "CPU")
        )
        precision = "+".join(filter(None, [_DTYPES[engine.dtype], spec.model.quantization]))
        found = Benchmark(subject.name, device, precision, batch_size, length, data=rows)
        try:
            found = _speeds(
                runner,
                CrossEntropyObjective(ObjectiveContext(ObjectiveConfig(), Generator(spec))),
                measures,
                found,
            )
        except Exception as error:
            if lacks_memory(error):
                raise RunError("There is not enough memory. Lower the batch size or the length.") from None
            raise
        if scored:
            loss = _total_nll(runner, scored, batch_size) / scored.tokens
            if not math.isfinite(loss):
                raise RunError("The model's loss is not finite. Try model.dtype=fp32.")
            found = replace(found, loss=loss, perplexity=math.exp(min(loss, MOST_LOSS)))
    return found


def _speeds(
    runner: StepRunner, objective: CrossEntropyObjective, measures: list[str], found: Benchmark
) -> Benchmark:
    """Generation goes first, since a process keeps much of the memory that training frees."""
    engine, size, length = runner.engine, found.batch_size, found.length
    # Low ids, because the high ones tend to be markers. Random rows share no start.
    ordinary = max(2, engine.text_config.vocab_size // 2)
    rows = torch.randint(1, ordinary, (size, length), generator=torch.Generator().manual_seed(0)).tolist()
    new, examples = length // 2, [Example((TokenSequence.of(row, [1.0] * length),)) for row in rows]

    def answer() -> None:
        with engine.evaluating():
            prompts = [row[:-new] for row in rows]
            generate(engine.model, prompts, [0], new, engine.device, min_new_tokens=new)

    def step() -> None:
        runner.train(
            objective.prepare_batch(examples, runner, 0), lr=0.0, seed=0
        )  # which leaves the weights as they are

    values: dict[str, Any] = {}
    for name, work, tokens in (("generation", answer, size * new), ("training", step, size * length)):
        if name in measures or "memory" in measures:
            timing = _timed(work, engine.device, _REPEATS if name in measures else 1)
            values |= {f"{name}_tokens_per_second": tokens / timing.seconds} if name in measures else {}
            values |= {f"{name}_peak_bytes": timing.peak_bytes} if "memory" in measures else {}
    return replace(found, **values)


def _timed(work: Callable[[], None], device: torch.device, repeats: int) -> _Timing:
    """The median, after one pass to warm up."""
    on_gpu, process, done = device.type == "cuda", psutil.Process(), threading.Event()
    peak, seconds = process.memory_info().rss, []

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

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
    finally:
        done.set()
    return _Timing(sorted(seconds[1:])[repeats // 2], torch.cuda.max_memory_allocated() if on_gpu else peak)


def _total_nll(runner: StepRunner, scored: Scored, batch_size: int) -> float:
    rows = range(scored.reader.rows)
    batches = (scored.reader.take(rows[start : start + batch_size]) for start in rows[::batch_size])
    return math.fsum(nll for batch in batches for nll in runner.losses(batch))
