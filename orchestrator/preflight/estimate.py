"""Estimates of a trial's memory and time, from the model's shapes and this machine's speed."""

import math
import statistics
import time
import warnings
from typing import Any

import torch
from peft import get_peft_model
from transformers import PreTrainedModel

from orchestrator.dataprep.scan import Scan
from orchestrator.dataprep.subsample import Flags
from orchestrator.preflight.report import Estimate
from orchestrator.sweep.planner import Work
from orchestrator.text import counted
from workers.data.example import Example
from workers.data.packing.padding import Padding
from workers.model.embeddings import resize_embeddings
from workers.model.load import choose_dtype, load_skeleton
from workers.model.logprobs import ForwardConfig, chunk_rows
from workers.model.matrices import body_modules, expert_shares
from workers.model.pretrained import load_vocabulary
from workers.model.quantization.weight_bytes import quantize_skeleton
from workers.model.vision.parts import modules_of, release_encoders, train_in_full
from workers.model.weights import lora_config
from workers.spec import Spec
from workers.step.activations import estimate_activations, find_scans, scan_chunk
from workers.step.images import pack_lengths
from workers.step.memory import choose_limits, device_bytes, held_bytes, length_bounds

_RUNTIME_BYTES = 0.8e9  # a worker before it loads a model
_MATMUL_TIME = 0.7  # the fraction of a step's time that is spent in matmuls
_BYTES_PER_LOGIT = 12  # in fp32: the logit, its softmax, and its gradient
_SAMPLED_STEPS = 32
_MEASURING_SECONDS = 1


def min_max_trials(spec: Spec) -> tuple[Spec, Spec]:
    """Returns the cheapest trial and the most expensive: each searched key at its least, and at its most."""
    least, most = {}, {}
    for key, domain in spec.sweep.space.items() if spec.sweep else []:
        values = sorted(domain, key=_size) if isinstance(domain, list) else [domain.low, domain.high]
        least[key], most[key] = values[0], values[-1]
    return spec.with_params(least), spec.with_params(most)


def _size(value: Any) -> float:
    if value is False:  # as in lora.experts, where it is cheaper than auto
        return -1
    if isinstance(value, int | float):
        return value
    if isinstance(value, list):
        return len(value)
    return math.inf if value in ("all-linear", "dora") else 0


def meta_model(spec: Spec) -> tuple[int, PreTrainedModel]:
    """Returns the base model's parameter count, and the model that a trial trains, on the meta device."""
    model, vocabulary = load_skeleton(spec.model, spec.vision), load_vocabulary(spec.model)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        resize_embeddings(model, vocabulary)
        total = model.requires_grad_(False).num_parameters()
        quantize_skeleton(model, spec)
        if spec.lora:
            config = lora_config(model, spec, spec.lora, vocabulary)
            model = get_peft_model(model, config, low_cpu_mem_usage=True).get_base_model()
            release_encoders(model, spec)
            return total, model
    train_in_full(model, spec)
    return total, model


class _EqualDevices:
    """A trial's devices, all taken to be like this machine's."""

    def __init__(self, spec: Spec) -> None:
        compute, has_gpu = spec.compute, torch.cuda.is_available()
        use_gpu = compute.wants_gpu or (compute.device == "auto" and has_gpu)
        self.device, self.count = torch.device("cuda" if use_gpu else "cpu"), compute.workers
        self.is_available = has_gpu or not use_gpu
        is_guess = not self.is_available and spec.model.dtype == "auto"
        self.dtype = torch.bfloat16 if is_guess else choose_dtype(spec.model, self.device)
        sharers = 1 if use_gpu else compute.workers
        self.memory = device_bytes(self.device) / sharers if self.is_available else 2.0**60  # bytes of each

    def min(self, value: int) -> int:
        return value


class CostModel:
    """Predicts a trial's memory and time, from the micro-batches of its first steps."""

    def __init__(self, spec: Spec, model: PreTrainedModel, scan: Scan) -> None:
        self._spec, self._model, self._scan = spec, model, scan
        self._devices = devices = _EqualDevices(spec)
        self._config = _likely_config(spec, model, devices.device)
        self._image_eval_flops, self._image_train_flops, self._image_activations = _image_costs(model, scan)
        # The most tokens that one row's rollouts can have.
        self._rollout_tokens = spec.max_rollout_tokens * (spec.objective.num_generations or 1)
        self._longest, largest = length_bounds(spec, int(scan.rows["longest"].max()), model.config)
        self._limits = choose_limits(model, spec.compute, devices.dtype, devices, largest, devices.memory)
        self.capacity = devices.memory * spec.compute.gpus_per_worker

        examples, size = scan.examples, spec.train.batch_size
        self._examples = examples[: size * min(_SAMPLED_STEPS, max(1, len(examples) // size))]
        steps = (self._examples[start : start + size] for start in range(0, len(self._examples), size))
        self._packs = [length for step in steps for length in self._pack_lengths(step, devices.count)]

    def shared_fraction(self) -> float:
        """Returns the fraction of tokens that are not computed again, being in a shared prefix."""
        separate = sum(sum(self._pack_lengths([example], 1)) for example in self._examples)
        return max(0, 1 - sum(self._packs) / separate)

    def estimate(self, least: Work, most: Work, disk_bytes: int) -> Estimate:
        """Estimates the trial, and a job that does this much work at the trial's speed."""
        if not self._devices.is_available:
            return Estimate("a GPU", self._memory(), disk_bytes, None, None)
        on_gpu, scan = self._devices.device.type == "cuda", self._scan
        # Workers on one machine's CPUs divide them, and are no faster together.
        rate = _MATMUL_TIME * self._matmul_throughput() * (self._devices.count if on_gpu else 1)
        plan = scan.summary.plan(self._spec)
        step = self._flops(scan.train, training=True) / plan.epoch_steps / rate
        evaluation, reference = self._flops(scan.eval, training=False) / rate, 0.0
        if self._spec.task_definition.precomputes_reference:
            reference = self._flops(scan.train, training=False) * min(1, plan.steps / plan.epoch_steps) / rate
        low, high = (work.steps * step + work.evaluations * evaluation + reference for work in (least, most))
        trial = plan.steps * step, len(plan.schedule().stops) * evaluation + reference
        name = torch.cuda.get_device_name() if on_gpu else counted(torch.get_num_threads(), "CPU")
        return Estimate(name, self._memory(), disk_bytes, *trial, (low, high))

    def _memory(self) -> int:
        """Returns a worker's peak bytes, which it reaches in the largest micro-batch."""
        model, scan, devices, dtype = self._model, self._scan, self._devices, self._devices.dtype
        rollouts = min(self._limits.target_tokens, self._rollout_tokens * self._spec.train.batch_size)
        tokens = max(self._longest, rollouts, *self._packs)
        usual_targets = tokens * scan.train_total("trained") / scan.train_total("tokens")
        targets = max(int(scan.rows["trained"].max()), rollouts, usual_targets)
        vocabulary = model.config.get_text_config().vocab_size
        logits = min(targets, chunk_rows(vocabulary, devices.device.type == "cpu")) * vocabulary
        activations = estimate_activations(model, dtype, devices.device, self._config.packing, self._longest)
        per_token = activations.per_token(self._limits.activation_checkpointing)
        images = int(scan.rows["images"].max() * self._image_activations * dtype.itemsize)
        state = held_bytes(model, self._spec.compute, dtype, devices)
        return int(_RUNTIME_BYTES + state + (tokens * per_token + images) + _BYTES_PER_LOGIT * logits)

    def _pack_lengths(self, step: list[Example], ranks: int) -> list[int]:
        return pack_lengths(step, ranks, self._config, self._limits)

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
        config, rows = self._model.config.get_text_config(), self._scan.rows
        tokens, hidden = rows["tokens"][mask].astype(float), getattr(config, "hidden_size", 1024)
        # A weight is used forward, for its input's gradient, and for its own if it is trained.
        passes = head_passes = attention_passes = 1.0
        if training:
            passes = 3 if self._limits.activation_checkpointing else 2
            head_passes = 3 if self._spec.modes["language"] == "full" else 2
            attention_passes = passes + 1.5
        body = sum(
            2 * weight.numel() * used * (passes + 1 if training and weight.requires_grad else passes)
            for weight, used in self._matrices()
        )
        head = 2 * hidden * config.vocab_size * head_passes
        attention = 4 * hidden * getattr(config, "num_hidden_layers", 32) * attention_passes
        pairs = (tokens * rows["longest"][mask]).sum() / 2  # of a token and one that it attends to
        computed = sum(self._packs) / sum(map(len, self._examples))
        text = (body * tokens.sum() + attention * pairs) * computed + head * rows["trained"][mask].sum()
        per_image = self._image_train_flops if training else self._image_eval_flops
        rollouts = (body + head) * self._rollout_tokens * len(tokens) if training else 0
        return float(text + per_image * rows["images"][mask].sum() + rollouts)

    def _matmul_throughput(self) -> float:
        """Measures FLOPs per second, in matmuls of training's shapes, up to a size that is quick."""
        device, dtype = self._devices.device, self._devices.dtype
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


def _likely_config(spec: Spec, model: PreTrainedModel, device: torch.device) -> ForwardConfig:
    """Guesses the probe's choice, which needs the weights: a tree, unless a scan cannot follow one."""
    packing = spec.compute.packing
    if packing == "auto":
        packing = "tree" if all(scan.follows_trees for scan in find_scans(model).values()) else "padded"
    return ForwardConfig(packing, True, Padding(chunk=scan_chunk(model, device)))


def _image_costs(model: PreTrainedModel, scan: Scan) -> tuple[float, float, float]:
    """Returns an average image's FLOPs to evaluate, its FLOPs to train, and the activations that it keeps."""
    config, processor = getattr(model.config, "vision_config", None), scan.encoder.image_processor
    if not (processor and scan.image_sequences and config):
        return 0, 0, 0
    rows = [(torch.from_numpy(row.ids)[None], [row.images]) for row in scan.image_sequences]
    values = sum(processor.inputs(*row, torch.float32)["pixel_values"].numel() for row in rows)
    side, width = getattr(config, "patch_size", 16), getattr(config, "hidden_size", 0)
    patches = values / (3 * side**2 * getattr(config, "temporal_patch_size", 1))
    patches /= sum(len(row.images) for row in scan.image_sequences)
    modules = modules_of(model, "encoder").values()
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    layers = getattr(config, "num_hidden_layers", None) or getattr(config, "depth", 0)
    tile = getattr(config, "window_size", None) or getattr(config, "image_size", math.inf)
    attended = min(patches, (tile / side) ** 2)  # by each patch
    forward = patches * (2 * sum(weight.numel() for weight in weights) + 4 * width * layers * attended)
    if any(weight.requires_grad for weight in weights):
        return forward, 3 * forward, patches * 24 * width * layers
    return forward, forward, patches * 24 * width  # a frozen encoder keeps one layer's at a time
