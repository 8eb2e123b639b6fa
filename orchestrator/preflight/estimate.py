"""Estimates of a trial's memory and time, from the model's shapes and this machine's speed."""

import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from transformers import PreTrainedModel

from orchestrator.dataprep.scan import Scan
from orchestrator.preflight.report import Estimate
from orchestrator.text import counted
from workers.contract.schedule import Schedule
from workers.data.example import Example
from workers.data.packing.micro_batches import computed_tokens, micro_batches, split_across_ranks
from workers.model.embeddings import resize_embeddings
from workers.model.load import choose_dtype, load_skeleton
from workers.model.logprobs import chunk_rows
from workers.model.parts import modules_of, text_modules, train_in_full
from workers.model.pretrained import load_vocabulary
from workers.model.weights import lora_config
from workers.spec import Spec
from workers.step.memory import bytes_per_token, choose_limits, device_bytes, extents, held_bytes

_RUNTIME_BYTES = 0.8e9  # a worker before it loads a model
_IN_PRODUCTS = 0.7  # the part of a step's time that goes on matrix products
_QUANTIZED_BYTES = {"nf4": 0.53, "int8": 1.0}
_LOGIT_COPIES = 3  # the logits, their softmax, and its slope
_SAMPLED_STEPS = 32
_MEASURING_SECONDS = 1


def cheapest_and_dearest(spec: Spec) -> tuple[Spec, Spec]:
    """With each searched key at its least, and at its most."""
    least, most = {}, {}
    for key, domain in spec.sweep.space.items() if spec.sweep else []:
        values = sorted(domain, key=_size) if isinstance(domain, list) else [domain.low, domain.high]
        least[key], most[key] = values[0], values[-1]
    return spec.with_params(least), spec.with_params(most)


def _size(value: Any) -> float:
    if isinstance(value, int | float):
        return value
    return len(value) if isinstance(value, list) else math.inf if value in ("all-linear", "dora") else 0


def outline(spec: Spec) -> tuple[int, Any]:
    """The number of the base's parameters, and the network that a trial would train, with no weights."""
    model, vocabulary = load_skeleton(spec.model, spec.vision), load_vocabulary(spec.model)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        resize_embeddings(model, vocabulary)
        total = parameters(model.requires_grad_(False))
        if spec.lora:
            config = lora_config(model, spec, spec.lora, vocabulary)
            return total, get_peft_model(model, config, low_cpu_mem_usage=True).get_base_model()
    train_in_full(model, spec)
    return total, model


def parameters(model: PreTrainedModel, trainable: bool = False) -> int:
    return sum(one.numel() for one in model.parameters() if one.requires_grad or not trainable)


@dataclass(frozen=True)
class _EqualDevices:
    device: torch.device
    count: int

    def min(self, value: int) -> int:
        return value


class Cost:
    def __init__(self, spec: Spec, model: PreTrainedModel, scan: Scan) -> None:
        self._spec, self._model, self._scan = spec, model, scan
        compute, has_gpu = spec.compute, torch.cuda.is_available()
        use_gpu = compute.wants_gpu or (compute.device == "auto" and has_gpu)
        self._device, self._is_here = torch.device("cuda" if use_gpu else "cpu"), has_gpu or not use_gpu
        is_known = self._is_here or spec.model.dtype != "auto"
        self._dtype = choose_dtype(spec.model, self._device) if is_known else torch.bfloat16
        whole = device_bytes(self._device) / (1 if use_gpu else compute.workers) if self._is_here else 2.0**60
        self.capacity = whole * compute.gpus_per_worker

        devices = _EqualDevices(self._device, compute.workers)
        longest, largest = extents(spec, int(scan.rows["longest"].max()), model.config)
        # Each row's sampled tokens, if every answer is as long as it may be.
        self._sampled = spec.max_rollout_tokens * (spec.objective.num_generations or 1)
        spared = self._spared_bytes()
        self._limits = choose_limits(model, compute, self._dtype, devices, largest, whole + spared)
        examples, size = scan.examples, spec.train.batch_size
        examples = examples[: size * min(_SAMPLED_STEPS, max(1, len(examples) // size))]
        self._packs = [
            n for at in range(0, len(examples), size) for n in self._pack_sizes(examples[at : at + size])
        ]
        self._computed = sum(self._packs) / sum(map(len, examples))
        alone = sum(computed_tokens([one], self._is_tree) for one in examples)
        self.shared = 1 - sum(self._packs) / alone

        sampled = min(self._limits.target_tokens, self._sampled * size)
        tokens, vocabulary = max(longest, sampled, *self._packs), model.config.get_text_config().vocab_size
        trained = max(
            int(scan.rows["trained"].max()), sampled, tokens * self._sum("trained") / self._sum("tokens")
        )
        logits = _LOGIT_COPIES * 4 * vocabulary * min(trained, chunk_rows(vocabulary, not use_gpu))
        activations = tokens * bytes_per_token(
            model, self._dtype, longest, self._limits.activation_checkpointing
        )
        held = held_bytes(model, compute, self._dtype, devices) - spared
        self._tower = Tower.of(model, scan)
        activations += self._tower.bytes_for(int(scan.rows["images"].max()), self._dtype)
        self.memory = int(_RUNTIME_BYTES + held + activations + logits)

    def estimate(self) -> Estimate:
        if not self._is_here:
            return Estimate("a GPU", self.memory, None, None)
        on_gpu, scan = self._device.type == "cuda", self._scan
        # Workers on one machine's CPUs divide them, and are no faster together.
        rate = _IN_PRODUCTS * self._product_rate() * (self._spec.compute.workers if on_gpu else 1)
        schedule = Schedule(self._spec.train, scan.summary.train_examples)
        training = self._operations(scan.train, True) * schedule.steps / schedule.epoch_steps
        evaluation = self._operations(scan.eval, False) * len(schedule.stops)
        if self._spec.task_definition.precomputes_reference:
            evaluation += self._operations(scan.train, False) * min(1, schedule.steps / schedule.epoch_steps)
        name = torch.cuda.get_device_name() if on_gpu else counted(torch.get_num_threads(), "CPU")
        return Estimate(name, self.memory, training / rate, evaluation / rate)

    @property
    def _is_tree(self) -> bool:
        return self._spec.compute.packing in ("auto", "tree")

    def _pack_sizes(self, step: list[Example]) -> list[int]:
        compute, tree = self._spec.compute, self._is_tree
        enough = 0 if compute.packing == "none" else self._limits.target_tokens
        parts = split_across_ranks(step, compute.workers, tree)
        return [
            computed_tokens(pack, tree)
            for part in parts
            for pack in micro_batches(part, enough, self._limits.max_tokens, tree)
        ]

    def _sum(self, name: str) -> int:
        return int(self._scan.rows[name][self._scan.train].sum())

    def _matrices(self) -> list[tuple[torch.Tensor, float]]:
        """Between the embeddings and the head, each with the share of it that one token uses."""
        model = self._model
        ends = {
            one
            for layer in (model.get_input_embeddings(), model.get_output_embeddings())
            for one in layer.modules()
        }
        chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        return [
            (weight, chosen / len(weight) if chosen and weight.ndim == 3 else 1)
            for module in text_modules(model).values()
            if module not in ends and not isinstance(module, torch.nn.Embedding)
            for weight in module.parameters(recurse=False)
            if weight.ndim > 1
        ]

    def _spared_bytes(self) -> float:
        """By quantization, which leaves experts alone."""
        if not (kind := self._spec.model.quantization):
            return 0
        rounded = sum(one.numel() for one, _ in self._matrices() if one.ndim == 2 and not one.requires_grad)
        return rounded * (self._dtype.itemsize - _QUANTIZED_BYTES[kind])

    def _operations(self, among: Any, training: bool) -> float:
        """A weight is used forward, for its input's gradient, and for its own if it is trained."""
        config, rows = self._model.config.get_text_config(), self._scan.rows
        tokens, hidden = rows["tokens"][among].astype(float), getattr(config, "hidden_size", 1024)
        passes = 2 + self._limits.activation_checkpointing if training else 1
        body = sum(
            2 * one.numel() * used * (passes + (training and one.requires_grad))
            for one, used in self._matrices()
        )
        head = (
            2 * hidden * config.vocab_size * (1 + training * (1 + (self._spec.modes["language"] == "full")))
        )
        pairs = (tokens * rows["longest"][among]).sum() / 2  # of a token and one that it attends to
        attention = 4 * hidden * getattr(config, "num_hidden_layers", 32) * (passes + 1.5 * training)
        given = (body * tokens.sum() + attention * pairs) * self._computed + head * rows["trained"][
            among
        ].sum()
        given += self._tower.operations(training) * rows["images"][among].sum()
        return float(given + (body + head) * self._sampled * len(tokens) * training)

    def _product_rate(self) -> float:
        """Operations a second, in products of the sizes that training has, up to a size that is quick."""
        most = 4096 if self._device.type == "cuda" else 1024
        width = min(most, getattr(self._model.config.get_text_config(), "hidden_size", most))
        rows = min(2 * most, sum(self._packs) // len(self._packs))
        left, right = (
            torch.randn(size, width, dtype=self._dtype, device=self._device) for size in (rows, 3 * width)
        )
        seconds: list[float] = []
        while len(seconds) < 3 or (sum(seconds) < _MEASURING_SECONDS and len(seconds) < 200):
            started = time.perf_counter()
            (left @ right.T)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        return float(6 * rows * width**2 / sorted(seconds)[len(seconds) // 2])


@dataclass(frozen=True)
class Tower:
    """For an average image."""

    patches: float = 0
    weights: int = 0
    width: int = 0
    layers: int = 0
    neighbours: float = 0  # that a patch attends to
    is_trained: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel, scan: Scan) -> "Tower":
        config = getattr(model.config, "vision_config", None)
        if not (scan.image_processor and scan.pictured and config):
            return cls()
        rows = [(torch.from_numpy(one.ids)[None], [one.images]) for one in scan.pictured]
        values = sum(scan.image_processor.inputs(*row, torch.float32)["pixel_values"].numel() for row in rows)
        side = getattr(config, "patch_size", 16)
        patches = values / (3 * side**2 * getattr(config, "temporal_patch_size", 1))
        patches /= sum(len(one.images) for one in scan.pictured)
        modules = modules_of(model, "encoder").values()
        weights = [one for module in modules for one in module.parameters(recurse=False)]
        tile = getattr(config, "window_size", None) or getattr(config, "image_size", math.inf)
        return cls(
            patches,
            sum(one.numel() for one in weights),
            getattr(config, "hidden_size", 0),
            getattr(config, "num_hidden_layers", None) or getattr(config, "depth", 0),
            min(patches, (tile / side) ** 2),
            any(one.requires_grad for one in weights),
        )

    def operations(self, training: bool) -> float:
        forward = self.patches * (2 * self.weights + 4 * self.width * self.layers * self.neighbours)
        return forward * (3 if training and self.is_trained else 1)

    def bytes_for(self, images: int, dtype: torch.dtype) -> int:
        """A frozen encoder keeps one layer's activations at a time."""
        layers = self.layers if self.is_trained else 1
        return int(images * self.patches * 24 * self.width * dtype.itemsize * layers)
