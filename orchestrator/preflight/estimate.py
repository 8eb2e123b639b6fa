"""Estimates of a trial's memory and time, from the model's shapes and the device's speed."""

import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from orchestrator.cluster.placement import GroupSize
from orchestrator.dataprep.scan import Scan
from orchestrator.dataprep.subsample import Flags, Numbers
from orchestrator.preflight.footprint import Footprint
from orchestrator.preflight.machines import Machine
from orchestrator.preflight.report import Estimate
from orchestrator.sweep.planner import Work
from orchestrator.text import counted
from workers.data.example import Example
from workers.model.devices import default_device
from workers.model.load import CPU, DTYPES
from workers.model.matrices import body_modules, expert_shares
from workers.step.images import pack_lengths

_MATMUL_TIME = 0.7  # the fraction of a step's time that is spent in matmuls
_SHARE_OF_PEAK = 0.4  # of a card's published rate. This is an assumption, and no measurement.
_SAMPLED_STEPS = 32
_MEASURING_SECONDS = 1


class CostModel:
    """Predicts the most expensive trial's memory and time, from the micro-batches of its first steps."""

    def __init__(self, footprint: Footprint, size: GroupSize, machine: Machine, scan: Scan) -> None:
        self._spec, self._model = footprint.trial, footprint.model(size.strategy)[1]
        self._size, self._machine, self._scan = size, machine, scan
        self._plan, self._images = footprint.plan(size), footprint.images(size)
        self._dtype = footprint.dtype(size)
        # The most tokens that one row's rollouts can have.
        self._rollout_tokens = self._spec.max_rollout_tokens * (self._spec.objective.num_generations or 1)

        examples, batch = scan.examples, self._spec.train.batch_size
        self._examples = examples[: batch * min(_SAMPLED_STEPS, max(1, len(examples) // batch))]
        steps = (self._examples[start : start + batch] for start in range(0, len(self._examples), batch))
        self._packs = [length for step in steps for length in self._pack_lengths(step, size.workers)]

    def shared_fraction(self) -> float:
        """Returns the fraction of tokens that are not computed again, being in a shared prefix."""
        separate = sum(sum(self._pack_lengths([example], 1)) for example in self._examples)
        return max(0, 1 - sum(self._packs) / separate)

    def estimate(self, least: Work, most: Work, disk_bytes: int, set_rows: list[Example]) -> Estimate:
        """Estimates the trial, and a job that does this much work at the trial's speed."""
        size, scan, on_gpu = self._size, self._scan, bool(self._size.gpu_bytes)
        share = self._spec.compute.gpus_per_worker
        gpus = share if share < 1 else size.workers
        untimed = Estimate(
            device=self._device_name(),
            memory_bytes=self._plan.peak_bytes,
            disk_bytes=disk_bytes,
            gpus=gpus if on_gpu else 0,
            workers=size.workers,
            strategy=size.strategy,
            dtype=next(name for name, dtype in DTYPES.items() if dtype == self._dtype),
            checkpointed_layers=self._plan.limits.checkpointed_layers,
            uncalibrated=on_gpu,
            published_flops=self._published_flops(),
        )
        if flops := untimed.published_flops:
            rate = _SHARE_OF_PEAK * flops
        elif self._machine.is_local:
            rate = _MATMUL_TIME * self._matmul_throughput()
        else:
            return untimed
        rate *= untimed.gpus or 1  # workers on one machine's CPUs divide them, and are no faster together
        plan = scan.summary.plan(self._spec)
        step = self._flops(scan.train, training=True) / plan.epoch_steps / rate
        evaluation, reference = self._flops(scan.eval, training=False) / rate, 0.0
        if self._spec.task_definition.precomputes_reference:
            reference = self._flops(scan.train, training=False) * min(1, plan.steps / plan.epoch_steps) / rate
        sets = self._set_flops(set_rows) / rate
        evaluation += sets
        low, high = (work.steps * step + work.evaluations * evaluation + reference for work in (least, most))
        scoring = len(plan.schedule().stops) * evaluation + reference
        untimed = replace(untimed, sets_seconds=len(plan.schedule().stops) * sets or None)
        return replace(
            untimed, training_seconds=plan.steps * step, evaluation_seconds=scoring, total_seconds=(low, high)
        )

    def _device_name(self) -> str:
        card, node = self._machine.card, self._machine.node
        if not self._size.gpu_bytes:
            return counted(torch.get_num_threads(), "CPU")
        return card.name if card else node.gpu.name if node.gpu else node.accelerator or "a GPU"

    def _published_flops(self) -> float | None:
        if not (card := self._machine.card):
            return None
        is_native = self._dtype == torch.float16 or (self._dtype == torch.bfloat16 and card.has_bf16)
        return card.half_flops if is_native else card.fp32_flops

    def _pack_lengths(self, step: list[Example], ranks: int) -> list[int]:
        return pack_lengths(step, ranks, self._plan.config, self._plan.limits)

    def _matrices(self) -> list[tuple[torch.Tensor, float]]:
        """Lists the weights between the embeddings and the head, with the share of each that a token uses."""
        shares = expert_shares(self._model)
        return [
            (weight, shares.get(module, 1))
            for module in body_modules(self._model).values()
            for weight in module.parameters(recurse=False)
            if weight.ndim > 1
        ]

    def _flops(self, mask: Flags, training: bool) -> float:
        """Counts the FLOPs of one pass over these rows."""
        rows = {name: self._scan.rows[name][mask] for name in ("tokens", "longest", "trained", "images")}
        computed = sum(self._packs) / sum(map(len, self._examples))
        return self._flops_of(rows, training, computed, 0 if training else len(self._scan.labels))

    def _set_flops(self, examples: list[Example]) -> float:
        """Counts those of scoring the rows of `eval.sets`, as if they shared no prefix."""
        tokens = np.array(list(map(len, examples)))
        trained = np.array([example.trained_tokens for example in examples])
        rows = {"tokens": tokens, "longest": tokens, "trained": trained, "images": np.zeros_like(tokens)}
        return self._flops_of(rows, training=False, computed=1, labels=0)

    def _flops_of(self, rows: dict[str, Numbers], training: bool, computed: float, labels: int) -> float:
        """`computed` is the fraction of the tokens that shared prefixes leave."""
        config = self._model.config.get_text_config()
        tokens, hidden = rows["tokens"].astype(float), getattr(config, "hidden_size", 1024)
        # A weight is used forward, for its input's gradient, and for its own if it is trained.
        passes = head_passes = attention_passes = 1.0
        if training:
            passes = 2 + self._plan.recomputed
            head_passes = 3 if self._spec.modes["language"] == "full" else 2
            attention_passes = passes + 1.5
        body = sum(
            2 * weight.numel() * used * (passes + 1 if training and weight.requires_grad else passes)
            for weight, used in self._matrices()
        )
        head = 2 * hidden * config.vocab_size * head_passes
        attention = 4 * hidden * getattr(config, "num_hidden_layers", 32) * attention_passes
        pairs = (tokens * rows["longest"]).sum() / 2  # of a token and one that it attends to
        text = (body * tokens.sum() + attention * pairs) * computed + head * rows["trained"].sum()
        per_image = self._images.training_flops if training else self._images.evaluation_flops
        rollouts = (body + head) * self._rollout_tokens * len(tokens) if training else 0
        images = per_image * rows["images"].sum()
        if labels:  # each is scored after each prompt
            replies = rows["trained"].sum()
            shares_prompts = self._plan.config.shares_prefixes and not images
            again = (body + head) * replies if shares_prompts else text + images
            return float(2 * (text + images) + (labels - 1) * again)
        return float(text + images + rollouts)

    def _matmul_throughput(self) -> float:
        """Measures FLOPs per second, in matmuls of training's shapes, up to a size that is quick."""
        device, dtype = default_device() if self._size.gpu_bytes else CPU, self._dtype
        widest = 4096 if device.type == "cuda" else 1024
        width = min(widest, getattr(self._model.config.get_text_config(), "hidden_size", widest))
        rows = min(2 * widest, sum(self._packs) // len(self._packs))
        left, right = (torch.randn(size, width, dtype=dtype, device=device) for size in (rows, 3 * width))
        seconds: list[float] = []
        while len(seconds) < 3 or (sum(seconds) < _MEASURING_SECONDS and len(seconds) < 200):
            started = time.perf_counter()
            (left @ right.T)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        return float(6 * rows * width**2 / statistics.median_high(seconds))
