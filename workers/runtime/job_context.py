"""What a rank holds for one job: its data, its generator, and the one model that is loaded at a time."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from workers.contract.plan import Plan
from workers.contract.protocol import Channel, MicroBatchLimits, WorkerJob
from workers.data.shards.order import step_positions
from workers.engine import Engine, OptimizerState, Strategy
from workers.generation.generator import Generator
from workers.model.load import choose_dtype, load_skeleton
from workers.model.logprobs import ForwardConfig
from workers.model.pretrained import load_vocabulary
from workers.model.tensor_names import own_names
from workers.model.weights import BaseModelCache, adapter_notes
from workers.objectives.reference import ReferenceModel, open_split
from workers.runtime.metric_thread import MetricThread
from workers.spec import Spec
from workers.step.images import pack_lengths
from workers.step.memory import choose_limits, length_bounds, set_activation_checkpointing
from workers.step.probe import choose_forward_config
from workers.step.runner import StepRunner
from workers.storage import Folder
from workers.training.evaluate import Evaluator
from workers.training.loop import ActiveTrial, trained_positions


class JobContext:
    def __init__(
        self, job: WorkerJob, channel: Channel, strategy: Strategy, bases: dict[str, BaseModelCache]
    ) -> None:
        """`bases` outlives the job. It holds one base model at most, which is replaced if it is another's."""
        self.spec, self.trials = job.spec, job.trials
        self.channel, self.ranks = channel, strategy.ranks
        self._job, self._strategy, self._bases = job, strategy, bases
        self._dtype = choose_dtype(job.spec.model, self.ranks.device)
        self._vocabulary = load_vocabulary(job.spec.model)

        cache = Folder(job.trials.parent.path, job.trials.fence) / "reference"
        self.train = open_split(job.spec.task_definition, job.train, cache / "train")
        self.eval = open_split(job.spec.task_definition, job.eval, cache / "eval")
        self.generator = Generator(job.spec, MetricThread(job.spec, channel, self.ranks.device))
        self.evaluator = Evaluator(job.spec, self.eval, self.generator)

        self.engine: Engine | None = None  # of the loaded model
        self.trial: ActiveTrial | None = None  # that the loaded model belongs to
        self.limits: MicroBatchLimits | None = None  # for the next model, in place of an estimate
        self._forward_config: ForwardConfig | None = None  # probed once, on the starting model

        if job.base not in bases:
            bases.clear()
            if strategy.partitions_weights:
                # A class that is first imported while DeepSpeed partitions loses its decorated constructor.
                load_skeleton(job.spec.model, job.spec.vision)
            with strategy.loading(job.spec.lora is None):
                bases[job.base] = BaseModelCache(job.spec, self._dtype, self.ranks.device)

    @property
    def base(self) -> BaseModelCache:
        return self._bases[self._job.base]

    def load(self, spec: Spec, weights: str | None = None, state: OptimizerState | None = None) -> StepRunner:
        """Replaces the loaded model, and its trial, with a fresh one, so that nothing carries over."""
        if self._forward_config is None and (weights or spec != self.spec):
            self.load(self.spec)  # rounding depends on the weights, so every start probes the same ones
        self.unload()
        # Initialised in partitions, random weights would depend on the number of workers.
        is_random = spec.has_random_weights and not weights
        with nullcontext() if is_random else self._strategy.loading(self.spec.lora is None):
            model = self.base.attach_adapter(spec, self._vocabulary, weights)
        if state and spec.lora:  # which may date from when a multimodal base was loaded without its towers
            state = replace(state, moments=own_names(model.get_base_model(), state.moments))
        longest, largest = length_bounds(self.spec, self._job.longest, model.config)
        limits = self.limits or choose_limits(model, spec.compute, self._dtype, self.ranks, largest)
        set_activation_checkpointing(model, limits.activation_checkpointing)
        self.engine = self._strategy.make_engine(model, spec.train, self._dtype, state)
        if self._forward_config is None:
            self._forward_config, reason = choose_forward_config(self.engine, spec.compute.packing, longest)
            if self.ranks.is_main:
                self.channel.note(self._describe(self._forward_config, reason, limits))
                for note in adapter_notes(spec, model):
                    self.channel.note(note)
        processor = self.generator.image_processor
        return StepRunner(self.engine, self._forward_config, limits, self.channel.note, processor)

    def unload(self) -> None:
        engine, self.engine, self.trial = self.engine, None, None
        if engine:
            engine.close()
            self.base.detach_adapter(engine.model)

    def plan(self, spec: Spec) -> Plan:
        return Plan(spec, self.train.rows, self.eval.rows)

    def reference_model(self, spec: Spec, until: int | None = None) -> ReferenceModel:
        """Offers the reference model to a trial that is about to train to step `until`, or to its end."""
        trained = trained_positions(spec, self.train.rows, until or self.plan(spec).steps)
        rows = {self.eval: range(self.eval.rows), self.train: trained}
        return ReferenceModel(self.ranks, rows, partial(self.load, self.spec), note=self.channel.note)

    def _describe(self, config: ForwardConfig, reason: str, limits: MicroBatchLimits) -> str:
        text = f"Packing: {config.packing}, since {reason}." if reason else f"Packing: {config.packing}."
        dataset_type = self.spec.dataset_type
        if self.spec.vision:
            text += " A row with images is computed by itself."
        elif config.shares_prefixes and not (dataset_type.is_prompt_only or dataset_type.joins_documents):
            examples = self.train.take(step_positions(1, self.train.rows, self.spec.train.batch_size, None))
            left = sum(pack_lengths(examples, self.ranks.count, config, limits))
            tokens = f"{left:,} of a batch's {sum(map(len, examples)):,} tokens"
            text += f" Shared prefixes are computed once, which leaves {tokens}."
        if switch := config.padding.switch:
            longer = "are batched apart" if config.padding.switches_once else "are not padded"
            text += f" Sequences of more than {switch:,} tokens {longer}."
        if not config.chunked:
            text += " The model alters its logits in its own way, so they are not chunked."
        if limits.activation_checkpointing:
            text += " Activation checkpointing is on, to save memory."
        return text
