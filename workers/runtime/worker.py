"""One rank of a warm group: it keeps the base model, and the last trial, between tasks and between jobs."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from safetensors.torch import load_file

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
from workers.data.shards import SplitReader
from workers.data.shards.order import step_positions
from workers.engine import ENGINES, Engine, OptimizerState
from workers.engine.ranks import Ranks
from workers.generation.generator import Generator
from workers.model.attention import use_tree_attention
from workers.model.load import choose_dtype, load_skeleton
from workers.model.logprobs import ForwardConfig
from workers.model.pretrained import load_vocabulary
from workers.model.weights import BaseModelCache
from workers.objectives import ObjectiveContext, make_objective
from workers.spec import Spec
from workers.step.memory import (
    choose_limits,
    exempt_imports_from_collection,
    extents,
    keep_freed_memory,
    set_activation_checkpointing,
)
from workers.step.probe import choose_forward_config
from workers.step.runner import StepRunner
from workers.training.datasets import JobData
from workers.training.evaluate import Evaluator
from workers.training.loop import ActiveTrial, train_until


class Worker:
    """Every rank of a group must be given the same jobs and tasks in the same order."""

    def __init__(self, job: WorkerJob, channel: Channel) -> None:
        torch.set_num_threads(job.threads)
        if not job.use_gpu:
            keep_freed_memory()
        self._engine_class = ENGINES[job.spec.compute.strategy]
        accelerator = self._engine_class.make_accelerator(job.spec.compute, job.use_gpu, _dtype(job))
        exempt_imports_from_collection()  # after DeepSpeed's, and before a model loads
        self.ranks = Ranks(accelerator, job.spec.compute.workers)
        self._bases: dict[str, BaseModelCache] = {}  # one at most
        self._engine: Engine | None = None
        self._trial: ActiveTrial | None = None
        self.take(job, channel)

    def take(self, job: WorkerJob, channel: Channel) -> None:
        """Turns to a job that has the first one's devices and strategy."""
        self._release()
        self._job, self._channel, self._dtype = job, channel, _dtype(job)
        self._given_limits: MicroBatchLimits | None = None
        self._generator, self._data = Generator(job.spec), JobData(job)
        self._evaluator = Evaluator(job.spec, self._data.eval, self._generator)
        self._forward_config: ForwardConfig | None = None
        self._vocabulary = load_vocabulary(job.spec.model)
        if job.base not in self._bases:
            self._bases.clear()
            if self._engine_class.partitions_weights:
                # A class that is first imported while DeepSpeed partitions loses its decorated constructor.
                load_skeleton(job.spec.model, job.spec.vision)
            with self._loading():
                self._bases[job.base] = BaseModelCache(job.spec, self._dtype, self.ranks.device)

    def do(self, item: WorkItem, limits: MicroBatchLimits | None = None) -> WorkResult:
        """`fit` is what an earlier group, which ran out of memory on this trial, left word to try."""
        self._given_limits = limits
        try:
            match item:
                case Baseline():
                    return self._baseline()
                case Segment():
                    return self._segment(item)
                case GenerateSamples():
                    runner = self._build(self._job.spec.with_params(item.params), item.weights)
                    return WorkResult(samples=self._evaluator.samples(runner))
        except BaseException:
            self._trial = None  # it may be half-way through a step
            raise

    def _baseline(self) -> WorkResult:
        spec = self._job.spec
        runner, evaluator = self._build(spec), Evaluator(spec, SplitReader(self._job.eval), self._generator)
        self._data.score_references(spec, None, self.ranks, lambda: runner, self._channel.note)
        objective = make_objective(spec.task_definition, ObjectiveContext(spec.objective, self._generator))
        return WorkResult(scores=evaluator.evaluate(runner, objective)[0] if evaluator.rows else {})

    def _segment(self, item: Segment) -> WorkResult:
        spec, start = self._job.spec.with_params(item.params), partial(self._build, self._job.spec)
        self._data.score_references(spec, item.until, self.ranks, start, self._channel.note)
        if not self._in_memory(item):
            self._trial = None
            self._trial = self._resume(item.trial, spec, item.until)
        assert self._trial
        outcome = train_until(self._trial, item.until, self._data.train, self._evaluator, self._channel)
        if has_diverged(outcome.history[-1]):
            self._trial = None
        return outcome

    def _in_memory(self, item: Segment) -> bool:
        """False too if another group has taken the trial further since."""
        trial = self._trial
        if trial is None or trial.id != item.trial or len(trial.history) > item.until:
            return False
        saved = trial.checkpoints.steps() if self.ranks.is_main else []
        return self.ranks.broadcast(max(saved, default=0) <= len(trial.history))

    def _resume(self, trial: str, spec: Spec, until: int) -> ActiveTrial:
        checkpoints = Checkpoints(self._job.trials / trial)
        found = self.ranks.broadcast(
            checkpoints.newest(until, self._channel.note) if self.ranks.is_main else None
        )
        keeps_start = spec.dataset_type.is_prompt_only and spec.objective.beta
        runner = self._build(spec) if keeps_start or not found else None
        start = runner.engine.copy_weights() if runner and keeps_start else None
        if found:
            del runner  # before its successor loads
            with found.folder.fetched() as folder:
                state = OptimizerState(load_file(folder / OPTIMIZER), len(found.history), found.loss_scale)
                runner = self._build(spec, str(folder / WEIGHTS), state)
        assert runner
        objective = make_objective(
            spec.task_definition, ObjectiveContext(spec.objective, self._generator, start)
        )
        return ActiveTrial(trial, spec, runner, objective, checkpoints, found.history if found else [])

    def _build(
        self, spec: Spec, weights: str | None = None, state: OptimizerState | None = None
    ) -> StepRunner:
        """Replaces whatever is in memory with a fresh engine, so that nothing carries over."""
        self._release()
        job = self._job
        # Drawn in parts, a new model's weights would depend on the number of workers.
        with nullcontext() if spec.is_new and not weights else self._loading():
            model = self._bases[job.base].attach_adapter(spec, self._vocabulary, weights)
        longest, largest = extents(job.spec, job.longest, model.config)
        limits = self._given_limits or choose_limits(model, spec.compute, self._dtype, self.ranks, largest)
        set_activation_checkpointing(model, limits.activation_checkpointing)
        self._engine = self._engine_class(self.ranks, model, spec.train, self._dtype, state)
        reason = None  # the probe runs, and is reported, once a job
        if self._forward_config is None:
            self._forward_config, reason = choose_forward_config(self._engine, spec.compute.packing, longest)
        use_tree_attention(model, self._forward_config.packing == "tree")
        runner = StepRunner(
            self._engine, self._forward_config, limits, self._channel.note, self._generator.image_processor
        )
        if reason is not None and self.ranks.is_main:
            self._channel.note(self._describe(runner, reason))
        return runner

    def _loading(self) -> AbstractContextManager[None]:
        return self._engine_class.loading(self.ranks.accelerator, self._job.spec.lora is None)

    def _describe(self, runner: StepRunner, reason: str) -> str:
        forward_config, train = runner.forward_config, self._job.spec.train
        text = f"Packing: {forward_config.packing}{f', since {reason}' * bool(reason)}."
        if runner.image_processor:
            text += " A row with images is computed by itself."
        elif forward_config.packing == "tree" and not (
            self._job.spec.dataset_type.is_prompt_only or self._job.spec.dataset_type.joins_documents
        ):
            examples = self._data.train.take(step_positions(1, self._data.train.rows, train.batch_size, None))
            computed, whole = runner.computed_tokens(examples), sum(map(len, examples))
            text += (
                f" Common starts are computed once, which leaves {computed:,} of a batch's {whole:,} tokens."
            )
        if not forward_config.chunked:
            text += " The model alters its logits in its own way, so they are not chunked."
        return text + " Activations are recomputed, to save memory." * runner.limits.activation_checkpointing

    def _release(self) -> None:
        engine, self._engine, self._trial = self._engine, None, None
        if engine:
            engine.close()
            self._bases[self._job.base].detach_adapter(engine.model)


def _dtype(job: WorkerJob) -> torch.dtype:
    return choose_dtype(job.spec.model, torch.device("cuda" if job.use_gpu else "cpu"))
