"""What a rank holds for one job: its data, its generator, and the one model that is loaded at a time."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from workers.contract.plan import Plan
from workers.contract.protocol import Channel, MicroBatchLimits, WorkerJob
from workers.data.example import Example
from workers.engine import Engine, OptimizerState, Strategy
from workers.generation.generator import Generator
from workers.model.fused_kernels import use_fused_kernels
from workers.model.load import choose_dtype, load_skeleton
from workers.model.logprobs import ForwardConfig
from workers.model.precision import FALLBACK_NOTE, NotFinite, has_fallback
from workers.model.pretrained import load_vocabulary
from workers.model.tensor_names import own_names
from workers.model.weights import BaseModelCache, adapter_notes
from workers.objectives.reference import ReferenceModel, open_split
from workers.runtime.metric_thread import MetricThread
from workers.runtime.overflow import no_room_for_fp32, try_step, with_targets
from workers.spec import Spec
from workers.step.checkpointing import set_activation_checkpointing
from workers.step.fusion_probe import Fusion, choose_fusion
from workers.step.images import pack_lengths
from workers.step.memory import length_bounds
from workers.step.memory_plan import Hardware, MemoryPlan, plan_memory, sample_size
from workers.step.probe import choose_forward_config
from workers.step.runner import StepRunner
from workers.storage import Folder
from workers.training.eval_sets import SetEvaluator
from workers.training.evaluate import Evaluator
from workers.training.loop import ActiveTrial, trained_positions

T = TypeVar("T")


class JobContext:
    def __init__(
        self, job: WorkerJob, channel: Channel, strategy: Strategy, bases: dict[str, BaseModelCache]
    ) -> None:
        """`bases` outlives the job. It holds one base model at most, which is replaced if it is another's."""
        self.spec, self.trials = job.spec, job.trials
        self.channel, self.ranks = channel, strategy.ranks
        self._job, self._strategy, self._bases = job, strategy, bases
        self._vocabulary = load_vocabulary(job.spec.model)

        cache = Folder(job.trials.parent.path, job.trials.fence) / "reference"
        self.train = open_split(job.spec.task_definition, job.train, cache / "train")
        self.eval = open_split(job.spec.task_definition, job.eval, cache / "eval")
        self.generator = Generator(job.spec, MetricThread(job.spec, channel, self.ranks.device), job.labels)
        sets = SetEvaluator(job.spec, job.trials.parent, job.longest)
        self.evaluator = Evaluator(job.spec, self.eval, self.generator, sets)

        self.engine: Engine | None = None  # of the loaded model
        self.trial: ActiveTrial | None = None  # that the loaded model belongs to
        self.limits: MicroBatchLimits | None = None  # for the next model, in place of an estimate
        self._probed: dict[torch.dtype, tuple[ForwardConfig, Fusion]] = {}  # once, on the starting model

        self._dtype = choose_dtype(job.spec.model, self.ranks.device)  # that trials start in
        self._in_fp32: MemoryPlan | None = None  # of a job that may have to leave fp16
        self._finite_rows: list[Example] | None = None  # on which the starting model was tried in fp16
        self._has_overflowed = False  # in the work item that is under way
        self._use_base(self._dtype)

    def in_finite_precision(self, work: Callable[[], T]) -> T:
        """Does a work item, and if it overflows fp16, does it again in fp32 from its last checkpoint."""
        try:
            return work()
        except NotFinite as error:
            self._announce_fp32(error, f"Trial {self.trial.id}: " if self.trial else "")
        self._has_overflowed = True
        self.unload()
        try:
            return work()
        finally:
            self._has_overflowed = False

    def load(self, spec: Spec, weights: str | None = None, state: OptimizerState | None = None) -> StepRunner:
        """Replaces the loaded model, and its trial, with a fresh one, so that nothing carries over."""
        if self._dtype == torch.float16 and self._finite_rows is None:
            self._try_fp16()
        # A trial that has been trained without a loss scale never goes to fp16.
        leaves_fp16 = self._has_overflowed or (state and state.loss_scale == 1 and self._can_leave_fp16)
        dtype = torch.float32 if leaves_fp16 else self._dtype
        if dtype not in self._probed and (weights or spec != self.spec):
            self._load(self.spec, dtype)  # rounding depends on the weights, so every start probes the same
        return self._load(spec, dtype, weights, state)

    def _try_fp16(self) -> None:
        """Tries the starting model on the first batch, which is the same for every group and every resume."""
        rows = with_targets(self._first_rows(self.spec.train.batch_size))
        try:
            try_step(self._load(self.spec, torch.float16), rows)
            self._finite_rows = rows
        except NotFinite as error:
            self._announce_fp32(error)
            self._dtype = torch.float32

    @property
    def _can_leave_fp16(self) -> bool:
        return bool(self._in_fp32 and self._in_fp32.fits)

    def _announce_fp32(self, error: NotFinite, subject: str = "") -> None:
        if not self._in_fp32:
            raise error
        if not self._in_fp32.fits:
            memory = Hardware.of(self.ranks).memory * self.spec.compute.gpus_per_worker
            raise no_room_for_fp32(self.spec, self._in_fp32.least_bytes, memory) from None
        if self.ranks.is_main:
            self.channel.note(subject + FALLBACK_NOTE)

    def _use_base(self, dtype: torch.dtype) -> None:
        self._strategy.use_precision(dtype)
        if (key := f"{self._job.base} in {dtype}") not in self._bases:
            if self._bases:
                self._bases.clear()
                gc.collect()  # a model has cycles, and the device may have no room for two
            if self._strategy.partitions_weights:
                # A class that is first imported while DeepSpeed partitions loses its decorated constructor.
                load_skeleton(self.spec.model, self.spec.vision)
            with self._strategy.loading(self.spec.lora is None):
                self._bases[key] = BaseModelCache(self.spec, dtype, self.ranks.device)

    @property
    def base(self) -> BaseModelCache:
        (base,) = self._bases.values()
        return base

    def _load(
        self, spec: Spec, dtype: torch.dtype, weights: str | None = None, state: OptimizerState | None = None
    ) -> StepRunner:
        self.unload()
        self._use_base(dtype)
        # Initialised in partitions, random weights would depend on the number of workers.
        is_random = spec.has_random_weights and not weights
        with nullcontext() if is_random else self._strategy.loading(self.spec.lora is None):
            model = self.base.attach_adapter(spec, self._vocabulary, weights)
        if state and spec.lora:  # which may date from when a multimodal base was loaded without its towers
            state = replace(state, moments=own_names(model.get_base_model(), state.moments))
        hardware, rows = Hardware.of(self.ranks), self._first_rows(sample_size(spec))
        plan = partial(plan_memory, model, spec, hardware=hardware, longest=self._job.longest, examples=rows)
        # Rank 0's plan holds for all, since a node may lack another's kernels.
        limits = self.limits or self.ranks.broadcast(plan(dtype).limits)
        if has_fallback(spec.model.dtype, dtype) and not self._in_fp32:
            self._in_fp32 = self.ranks.broadcast(plan(torch.float32))
        set_activation_checkpointing(model, limits.checkpointed_layers)
        self.engine = self._strategy.make_engine(model, spec.train, dtype, state)
        if dtype not in self._probed:
            self._probed[dtype] = self._probe(self.engine, limits)
        config, fusion = self._probed[dtype]
        use_fused_kernels(model, fusion.enabled)
        finite = None if self._can_leave_fp16 else self._finite_rows
        return StepRunner(
            self.engine, config, limits, self.channel.note, self.generator.image_processor, finite
        )

    def _probe(self, engine: Engine, limits: MicroBatchLimits) -> tuple[ForwardConfig, Fusion]:
        longest, _ = length_bounds(self.spec, self._job.longest, engine.model.config)
        config, reason = choose_forward_config(engine, self.spec.compute.packing, longest)
        fusion = choose_fusion(engine, config)
        if self.ranks.is_main:
            self.channel.note(f"{self._describe(config, reason, limits)} {fusion.note}".strip())
            for note in [] if self._probed else adapter_notes(self.spec, engine.model):
                self.channel.note(note)
        return config, fusion

    def _first_rows(self, count: int) -> list[Example]:
        return self.train.take(range(min(count, self.train.rows)))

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
            examples = self._first_rows(self.spec.train.batch_size)
            left = sum(pack_lengths(examples, self.ranks.count, config, limits))
            tokens = f"{left:,} of a batch's {sum(map(len, examples)):,} tokens"
            text += f" Shared prefixes are computed once, which leaves {tokens}."
        if config.attention_note:
            text += f" {config.attention_note}"
        if switch := config.padding.switch:
            longer = "are batched apart" if config.padding.switches_once else "are not padded"
            text += f" Sequences of more than {switch:,} tokens {longer}."
        if not config.chunked:
            text += " The model alters its logits in its own way, so they are not chunked."
        if limits.checkpointed_layers:
            text += f" To save memory, there is {limits.describe_checkpointing()}."
        return text
