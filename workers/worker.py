"""One rank of a warm group: it keeps the base model, and the last trial, between tasks and between jobs."""

import warnings
from typing import Any

import torch
from safetensors.torch import load_file

from workers.checkpoint import OPTIMIZER, WEIGHTS, Checkpoints
from workers.data.shards import SplitReader
from workers.engine import ENGINES, Engine, OptimizerState
from workers.errors import InputError
from workers.evaluate import Evaluator
from workers.loop import Trial, train_until
from workers.model.load import choose_dtype
from workers.model.probe import choose_route
from workers.model.scorer import Route
from workers.model.weights import Base
from workers.objectives import OBJECTIVES
from workers.protocol import Answer, Baseline, Channel, Job, Outcome, Segment, Task, has_diverged
from workers.ranks import Ranks
from workers.spec import Spec
from workers.step import Stepper

# Attention over a pack costs the square of its length, so a larger budget soon stops paying.
AUTO_BUDGET = {"cpu": 1024, "cuda": 4096}


class Worker:
    """Every rank of a group must be given the same jobs and tasks in the same order."""

    def __init__(self, job: Job, channel: Channel) -> None:
        torch.set_num_threads(job.threads)
        self._engine_class = ENGINES[job.spec.compute.strategy]
        accelerator = self._engine_class.make_accelerator(job.use_gpu, _dtype(job))
        self.ranks = Ranks(accelerator, job.spec.compute.workers)
        self._bases: dict[str, Base] = {}  # one at most
        self._engine: Engine | None = None
        self._trial: Trial | None = None
        self.take(job, channel)

    def take(self, job: Job, channel: Channel) -> None:
        """Turns to a job that has the first one's devices and strategy."""
        self._release()
        self._job, self._channel, self._dtype = job, channel, _dtype(job)
        budget = job.spec.compute.micro_batch_tokens
        self._budget = AUTO_BUDGET[self.ranks.device.type] if budget == "auto" else budget
        self._train, self._evaluator = SplitReader(job.train), Evaluator(job.spec, SplitReader(job.eval))
        self._route: Route | None = None
        if job.base not in self._bases:
            self._bases.clear()
            self._bases[job.base] = Base(job.spec, self._dtype)

    def do(self, task: Task) -> Outcome:
        try:
            match task:
                case Baseline():
                    stepper = self._build(self._job.spec)
                    return Outcome(
                        scores=self._evaluator.evaluate(stepper)[0] if self._evaluator.rows else {}
                    )
                case Segment():
                    return self._segment(task)
                case Answer():
                    stepper = self._build(self._job.spec.with_params(task.params), task.weights)
                    return Outcome(samples=self._evaluator.samples(stepper))
        except BaseException:
            self._trial = None  # it may be half-way through a step
            raise

    def _segment(self, task: Segment) -> Outcome:
        if not self._in_memory(task):
            self._trial = None
            self._trial = self._resume(task)
        assert self._trial
        outcome = train_until(self._trial, task.until, self._train, self._evaluator, self._channel)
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

    def _resume(self, task: Segment) -> Trial:
        spec = self._job.spec.with_params(task.params)
        checkpoints = Checkpoints(self._job.trials / task.trial)
        found = self.ranks.from_first(
            checkpoints.newest(task.until, self._channel.note) if self.ranks.is_first else None
        )
        if found is None:
            return Trial(task.trial, spec, self._build(spec), checkpoints, [])
        state = OptimizerState(load_file(found.folder.file(OPTIMIZER)), len(found.history), found.loss_scale)
        stepper = self._build(spec, found.folder.file(WEIGHTS), state)
        return Trial(task.trial, spec, stepper, checkpoints, found.history)

    def _build(self, spec: Spec, weights: str | None = None, state: OptimizerState | None = None) -> Stepper:
        """Replaces whatever is in memory with a fresh engine, so that nothing carries over."""
        self._release()
        network = self._bases[self._job.base].lend(spec, weights)
        self._set_activation_checkpointing(network)
        self._engine = self._engine_class(self.ranks, network, spec.train, self._dtype, state)
        if self._route is None:
            self._route, notes = choose_route(self._engine, spec.compute.packing, self._job.longest)
            for note in notes if self.ranks.is_first else []:
                self._channel.note(note)
        return Stepper(self._engine, OBJECTIVES[spec.task](), self._route, self._budget)

    def _release(self) -> None:
        engine, self._engine, self._trial = self._engine, None, None
        if engine:
            engine.close()
            self._bases[self._job.base].take_back(engine.scorer.network)

    def _set_activation_checkpointing(self, network: Any) -> None:
        wanted = self._job.spec.compute.activation_checkpointing
        if wanted == "auto":
            wanted = network.supports_gradient_checkpointing and self._activations_are_large(network)
        elif wanted and not network.supports_gradient_checkpointing:
            raise InputError(
                "compute.activation_checkpointing: this model does not support it. Set it to auto."
            )
        active = any(getattr(module, "gradient_checkpointing", False) for module in network.modules())
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is too new
            if wanted and not active:
                network.gradient_checkpointing_enable({"use_reentrant": False})
            elif active and not wanted:
                network.gradient_checkpointing_disable()

    def _activations_are_large(self, network: Any) -> bool:
        """Whether a micro-batch's activations may pass a quarter of a GPU's memory, or 8 GB on a CPU."""
        config = network.config.get_text_config()
        # A layer keeps about 40 vectors of the hidden size for each token.
        per_token = 40 * getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
        size = per_token * self._dtype.itemsize * max(self._budget, self._job.longest)
        device = self.ranks.device
        room = torch.cuda.get_device_properties(device).total_memory / 4 if device.type == "cuda" else 8e9
        return self.ranks.any(size > room)


def _dtype(job: Job) -> torch.dtype:
    return choose_dtype(job.spec.model, torch.device("cuda" if job.use_gpu else "cpu"))
