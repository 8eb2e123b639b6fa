"""One rank of a warm group: it keeps the base model, and the last trial, between tasks and between jobs."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from safetensors.torch import load_file

from workers.answering import Answerer
from workers.checkpoint import OPTIMIZER, WEIGHTS, Checkpoints
from workers.data.order import step_positions
from workers.data.shards import SplitReader
from workers.engine import ENGINES, Engine, OptimizerState
from workers.evaluate import Evaluator
from workers.job_data import JobData
from workers.loop import Trial, train_until
from workers.memory import (
    choose_fit,
    exempt_imports_from_collection,
    extents,
    keep_freed_memory,
    set_recomputing,
)
from workers.model.attention import use_tree_attention
from workers.model.files import load_vocabulary
from workers.model.load import choose_dtype, load_skeleton
from workers.model.probe import choose_route
from workers.model.scorer import Route
from workers.model.weights import Base
from workers.objectives import OBJECTIVES, Means
from workers.protocol import Answer, Baseline, Channel, Fit, Job, Outcome, Segment, Task, has_diverged
from workers.ranks import Ranks
from workers.spec import Spec
from workers.step import Stepper


class Worker:
    """Every rank of a group must be given the same jobs and tasks in the same order."""

    def __init__(self, job: Job, channel: Channel) -> None:
        torch.set_num_threads(job.threads)
        if not job.use_gpu:
            keep_freed_memory()
        self._engine_class = ENGINES[job.spec.compute.strategy]
        accelerator = self._engine_class.make_accelerator(job.spec.compute, job.use_gpu, _dtype(job))
        exempt_imports_from_collection()  # after DeepSpeed's, and before a model loads
        self.ranks = Ranks(accelerator, job.spec.compute.workers)
        self._bases: dict[str, Base] = {}  # one at most
        self._engine: Engine | None = None
        self._trial: Trial | None = None
        self.take(job, channel)

    def take(self, job: Job, channel: Channel) -> None:
        """Turns to a job that has the first one's devices and strategy."""
        self._release()
        self._job, self._channel, self._dtype = job, channel, _dtype(job)
        self._given_fit: Fit | None = None
        self._answerer, self._data = Answerer(job.spec), JobData(job)
        self._evaluator = Evaluator(job.spec, self._data.eval, self._answerer)
        self._route: Route | None = None
        self._vocabulary = load_vocabulary(job.spec.model)
        if job.base not in self._bases:
            self._bases.clear()
            if self._engine_class.partitions_weights:
                # A class that is first imported while DeepSpeed partitions loses its decorated constructor.
                load_skeleton(job.spec.model, job.spec.vision)
            with self._loading():
                self._bases[job.base] = Base(job.spec, self._dtype, self.ranks.device)

    def do(self, task: Task, fit: Fit | None = None) -> Outcome:
        """`fit` is what an earlier group, which ran out of memory on this trial, left word to try."""
        self._given_fit = fit
        try:
            match task:
                case Baseline():
                    return self._baseline()
                case Segment():
                    return self._segment(task)
                case Answer():
                    stepper = self._build(self._job.spec.with_params(task.params), task.weights)
                    return Outcome(samples=self._evaluator.samples(stepper))
        except BaseException:
            self._trial = None  # it may be half-way through a step
            raise

    def _baseline(self) -> Outcome:
        spec = self._job.spec
        stepper, evaluator = self._build(spec), Evaluator(spec, SplitReader(self._job.eval), self._answerer)
        self._data.score_references(spec, None, self.ranks, lambda: stepper, self._channel.note)
        objective = OBJECTIVES[spec.task](Means(spec.objective, self._answerer))
        return Outcome(scores=evaluator.evaluate(stepper, objective)[0] if evaluator.rows else {})

    def _segment(self, task: Segment) -> Outcome:
        spec, start = self._job.spec.with_params(task.params), partial(self._build, self._job.spec)
        self._data.score_references(spec, task.until, self.ranks, start, self._channel.note)
        if not self._in_memory(task):
            self._trial = None
            self._trial = self._resume(task.trial, spec, task.until)
        assert self._trial
        outcome = train_until(self._trial, task.until, self._data.train, self._evaluator, self._channel)
        if has_diverged(outcome.history[-1]):
            self._trial = None
        return outcome

    def _in_memory(self, task: Segment) -> bool:
        """False too if another group has taken the trial further since."""
        trial = self._trial
        if trial is None or trial.id != task.trial or len(trial.history) > task.until:
            return False
        saved = trial.checkpoints.steps() if self.ranks.is_first else []
        return self.ranks.from_first(max(saved, default=0) <= len(trial.history))

    def _resume(self, trial: str, spec: Spec, until: int) -> Trial:
        checkpoints = Checkpoints(self._job.trials / trial)
        found = self.ranks.from_first(
            checkpoints.newest(until, self._channel.note) if self.ranks.is_first else None
        )
        keeps_start = spec.task == "grpo" and spec.objective.beta
        stepper = self._build(spec) if keeps_start or not found else None
        start = stepper.engine.copy_weights() if stepper and keeps_start else None
        if found:
            del stepper  # before its successor loads
            with found.folder.fetched() as folder:
                state = OptimizerState(load_file(folder / OPTIMIZER), len(found.history), found.loss_scale)
                stepper = self._build(spec, str(folder / WEIGHTS), state)
        assert stepper
        objective = OBJECTIVES[spec.task](Means(spec.objective, self._answerer, start))
        return Trial(trial, spec, stepper, objective, checkpoints, found.history if found else [])

    def _build(self, spec: Spec, weights: str | None = None, state: OptimizerState | None = None) -> Stepper:
        """Replaces whatever is in memory with a fresh engine, so that nothing carries over."""
        self._release()
        job = self._job
        # Drawn in parts, a new model's weights would depend on the number of workers.
        with nullcontext() if spec.is_new and not weights else self._loading():
            network = self._bases[job.base].lend(spec, self._vocabulary, weights)
        longest, largest = extents(job.spec, job.longest, network.config)
        fit = self._given_fit or choose_fit(network, spec.compute, self._dtype, self.ranks, largest)
        set_recomputing(network, fit.recompute)
        self._engine = self._engine_class(self.ranks, network, spec.train, self._dtype, state)
        reason = None  # the probe runs, and is reported, once a job
        if self._route is None:
            self._route, reason = choose_route(self._engine, spec.compute.packing, longest)
        use_tree_attention(network, self._route.packing == "tree")
        stepper = Stepper(self._engine, self._route, fit, self._channel.note, self._answerer.viewer)
        if reason is not None and self.ranks.is_first:
            self._channel.note(self._describe(stepper, reason))
        return stepper

    def _loading(self) -> AbstractContextManager[None]:
        return self._engine_class.loading(self.ranks.accelerator, self._job.spec.lora is None)

    def _describe(self, stepper: Stepper, reason: str) -> str:
        route, train = stepper.route, self._job.spec.train
        text = f"Packing: {route.packing}{f', since {reason}' * bool(reason)}."
        if stepper.viewer:
            text += " A row with images is computed by itself."
        elif route.packing == "tree" and self._job.spec.task in ("sft", "dpo"):
            examples = self._data.train.take(step_positions(1, self._data.train.rows, train.batch_size, None))
            computed, whole = stepper.computed_tokens(examples), sum(map(len, examples))
            text += (
                f" Common starts are computed once, which leaves {computed:,} of a batch's {whole:,} tokens."
            )
        if not route.chunked:
            text += " The model alters its logits in its own way, so they are not chunked."
        return text + " Activations are recomputed, to save memory." * stepper.fit.recompute

    def _release(self) -> None:
        engine, self._engine, self._trial = self._engine, None, None
        if engine:
            engine.close()
            self._bases[self._job.base].take_back(engine.scorer.network)


def _dtype(job: Job) -> torch.dtype:
    return choose_dtype(job.spec.model, torch.device("cuda" if job.use_gpu else "cpu"))
