"""One rank of a warm group. It keeps the base model between jobs, and the last trial between work items."""

from dataclasses import replace
from functools import cache, partial

import torch

from workers.contract.checkpoint import OPTIMIZER, WEIGHTS, Checkpoints
from workers.contract.protocol import (
    Baseline,
    Channel,
    GenerateSamples,
    MicroBatchLimits,
    Segment,
    WorkerJob,
    WorkItem,
    WorkResult,
    has_diverged,
)
from workers.engine import OptimizerState, Strategy
from workers.model.load import choose_dtype
from workers.model.weights import BaseModelCache
from workers.objectives import make_objective
from workers.runtime.job_context import JobContext
from workers.step.memory import exempt_imports_from_collection, keep_freed_memory
from workers.storage.tensors import load_shards
from workers.training.loop import ActiveTrial, train_until


class Worker:
    """Every rank of a group must be given the same jobs and work items, in the same order."""

    def __init__(self, job: WorkerJob, channel: Channel) -> None:
        torch.set_num_threads(job.threads)
        torch.backends.cuda.enable_cudnn_sdp(False)  # as `without_cudnn_attention`, in a process that is ours
        if not job.use_gpu:
            keep_freed_memory()
        dtype = choose_dtype(job.spec.model, torch.device("cuda" if job.use_gpu else "cpu"))
        self._strategy = Strategy(job.spec.compute, job.use_gpu, dtype)
        exempt_imports_from_collection()  # after DeepSpeed's, and before a model loads
        self.ranks = self._strategy.ranks
        if job.use_gpu and (share := job.spec.compute.gpus_per_worker) < 1:  # or its cache would take all
            torch.cuda.set_per_process_memory_fraction(share, self.ranks.device.index)
        self._bases: dict[str, BaseModelCache] = {}
        self.job = JobContext(job, channel, self._strategy, self._bases)

    def take(self, job: WorkerJob, channel: Channel) -> None:
        """Switches to another job, which must have the first one's devices and strategy."""
        self.job.unload()
        self.job = JobContext(job, channel, self._strategy, self._bases)

    def do(self, item: WorkItem, limits: MicroBatchLimits | None = None) -> WorkResult:
        """Does one work item. `limits` come from an earlier group that ran out of memory on its trial."""
        job = self.job
        job.limits = limits
        try:
            return job.in_finite_precision(partial(_do, job, item))
        except BaseException:
            job.trial = None  # it may be half-way through a step
            raise


def _do(job: JobContext, item: WorkItem) -> WorkResult:
    match item:
        case Baseline():
            return WorkResult(scores=_baseline_scores(job, item))
        case Segment():
            return _train_segment(job, item)
        case GenerateSamples():
            runner = job.load(job.spec.with_params(item.params), item.weights)
            return WorkResult(samples=job.evaluator.samples(runner))


def _baseline_scores(job: JobContext, baseline: Baseline) -> dict[str, float | None]:
    objective = make_objective(job.spec, job.generator, is_baseline=not baseline.without_adapter)
    if baseline.without_adapter:  # measured as a trial is, against the starting model as any reference
        objective.setup(job.reference_model(job.spec))
        runner = job.load(job.spec.with_params({"model.adapter": None}))  # a new adapter changes nothing
    else:
        runner = job.load(job.spec)
        objective.setup(replace(job.reference_model(job.spec), load=lambda: runner))
    return job.evaluator.evaluate_all(runner, objective)[0] if job.eval.rows else {}


def _train_segment(job: JobContext, segment: Segment) -> WorkResult:
    if job.trial and _continues(job.trial, segment):
        # If this has to load the reference model, the trial makes way, and is built again below.
        job.trial.objective.setup(job.reference_model(job.trial.spec, segment.until))
    else:
        job.trial = None
    job.trial = job.trial or _build_trial(job, segment)
    schedule = segment.schedule or job.plan(job.trial.spec).schedule()
    result = train_until(job.trial, schedule, segment.until, job.train, job.evaluator, job.channel)
    if has_diverged(result.history[-1]):
        job.trial = None
    return result


def _continues(trial: ActiveTrial, segment: Segment) -> bool:
    """Whether the segment goes on from the trial in memory, and no other group has taken that further."""
    if trial.id != segment.trial or len(trial.history) > segment.until:
        return False
    saved = trial.checkpoints.steps() if trial.runner.ranks.is_main else []
    return trial.runner.ranks.broadcast(max(saved, default=0) <= len(trial.history))


def _build_trial(job: JobContext, segment: Segment) -> ActiveTrial:
    """Loads a trial from its newest checkpoint up to the segment's end, or else with its initial weights."""
    spec = job.spec.with_params(segment.params)
    load_initial = cache(partial(job.load, spec))
    objective = make_objective(spec, job.generator)
    objective.setup(replace(job.reference_model(spec, segment.until), load_trial=load_initial))

    checkpoints = Checkpoints(job.trials / segment.trial)
    newest = checkpoints.newest(segment.until, job.channel.note) if job.ranks.is_main else None
    saved = job.ranks.broadcast(newest)
    if not saved:
        return ActiveTrial(segment.trial, spec, load_initial(), objective, checkpoints, [])
    load_initial.cache_clear()  # frees that model before the next one loads
    with saved.folder.fetched() as folder:
        state = OptimizerState(load_shards(folder / OPTIMIZER), len(saved.history), saved.loss_scale)
        runner = job.load(spec, str(folder / WEIGHTS), state)
    return ActiveTrial(segment.trial, spec, runner, objective, checkpoints, saved.history)
