"""One rank of a warm group: it keeps the base model, and the last trial, between tasks."""

import warnings
from typing import Any

import torch
from safetensors.torch import load_file

from workers.checkpoint import OPTIMIZER, WEIGHTS, Checkpoints
from workers.data.render import Renderer
from workers.data.shards import SplitReader
from workers.engine import ENGINES, Engine, OptimizerState
from workers.errors import InputError
from workers.loop import Trial, train_until
from workers.model.files import context_length, load_tokenizer
from workers.model.generate import generate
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
_SAMPLE_POOL = 256


class Worker:
    """Every rank of a group must be given the same tasks in the same order."""

    def __init__(self, job: Job, channel: Channel) -> None:
        torch.set_num_threads(job.threads)
        self._job, self._channel = job, channel
        self._dtype = choose_dtype(job.spec.model, torch.device("cuda" if job.use_gpu else "cpu"))
        self._engine_class = ENGINES[job.spec.compute.strategy]
        accelerator = self._engine_class.make_accelerator(job.use_gpu, self._dtype)
        self.ranks = Ranks(accelerator, job.spec.compute.workers)
        budget = job.spec.compute.micro_batch_tokens
        self._budget = AUTO_BUDGET[self.ranks.device.type] if budget == "auto" else budget
        self._train, self._eval = SplitReader(job.train), SplitReader(job.eval)
        self._base = Base(job.spec, self._dtype)
        self._route: Route | None = None
        self._engine: Engine | None = None
        self._trial: Trial | None = None

    def do(self, task: Task) -> Outcome:
        try:
            match task:
                case Baseline():
                    stepper = self._build(self._job.spec)
                    return Outcome(eval_loss=stepper.evaluate(self._eval) if self._eval.rows else None)
                case Segment():
                    return self._segment(task)
                case Answer():
                    return self._answer(task)
        except BaseException:
            self._trial = None  # it may be half-way through a step
            raise

    def _segment(self, task: Segment) -> Outcome:
        if not self._in_memory(task):
            self._trial = None
            self._trial = self._resume(task)
        assert self._trial
        outcome = train_until(self._trial, task.until, self._train, self._eval, self._channel)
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
        network = self._base.lend(spec, weights)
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
            self._base.take_back(engine.scorer.network)

    def _set_activation_checkpointing(self, network: Any) -> None:
        wanted = self._job.spec.compute.activation_checkpointing
        if wanted == "auto":
            wanted = network.supports_gradient_checkpointing and self._activations_are_large(network)
        elif wanted and not network.supports_gradient_checkpointing:
            raise InputError(
                "compute.activation_checkpointing: this model does not support it. Set it to auto."
            )
        if wanted and not any(
            getattr(module, "gradient_checkpointing", False) for module in network.modules()
        ):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is too new
                network.gradient_checkpointing_enable({"use_reentrant": False})

    def _activations_are_large(self, network: Any) -> bool:
        """Whether a micro-batch's activations may pass a quarter of a GPU's memory, or 8 GB on a CPU."""
        config = network.config.get_text_config()
        # A layer keeps about 40 vectors of the hidden size for each token.
        per_token = 40 * getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
        size = per_token * self._dtype.itemsize * max(self._budget, self._job.longest)
        device = self.ranks.device
        room = torch.cuda.get_device_properties(device).total_memory / 4 if device.type == "cuda" else 8e9
        return self.ranks.any(size > room)

    def _answer(self, task: Answer) -> Outcome:
        spec = self._job.spec.with_params(task.params)
        pool = self._eval.take(range(min(self._eval.rows, max(_SAMPLE_POOL, spec.eval.samples))))
        asked = {example.prompt: example.sequences[-1] for example in pool if example.prompt}
        chosen = [(prompt, one) for prompt, one in asked.items() if one.reply_start < len(one)]
        if not (chosen := chosen[: spec.eval.samples]):
            return Outcome()
        tokenizer = load_tokenizer(spec.model)
        stop_ids = sorted(Renderer(tokenizer, spec.data.train_on).stop_ids)
        engine = self._build(spec, task.weights).engine
        network = engine.scorer.network
        prompts = [one.ids[: one.reply_start].tolist() for _, one in chosen]
        limit = spec.eval.generation.max_new_tokens
        if context := context_length(network.config):
            limit = min(limit, context - max(len(prompt) for prompt in prompts))
        with engine.evaluating():
            answers = generate(network, prompts, stop_ids, limit, engine.device)
        references = [
            [i for i in one.ids[one.reply_start :].tolist() if i not in stop_ids] for _, one in chosen
        ]
        return Outcome(
            samples=[
                {
                    "prompt": prompt,
                    "reference": tokenizer.decode(reference),
                    "answer": tokenizer.decode(answer),
                }
                for (prompt, _), reference, answer in zip(chosen, references, answers, strict=True)
            ]
        )
