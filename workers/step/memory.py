"""How much a device can take at once, and the settings that trade memory for time."""

import ctypes
import gc
import os
import platform
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel

from workers.contract.protocol import MicroBatchLimits
from workers.errors import InputError
from workers.model.attention import keeps_weights
from workers.model.pretrained import context_length
from workers.sections import Compute
from workers.spec import Spec

ENOUGH_TOKENS = {"cpu": 512, "cuda": 8192}  # a larger micro-batch is hardly faster
_USABLE = {"cpu": 0.6, "cuda": 0.8}  # of the memory; the rest is for logits, the allocator and other programs
_CGROUP = Path("/sys/fs/cgroup")


class Devices(Protocol):
    """A group's ranks, or an estimate's idea of them."""

    @property
    def device(self) -> torch.device: ...
    @property
    def count(self) -> int: ...
    def min(self, value: int) -> int: ...


def extents(spec: Spec, longest: int, config: Any) -> tuple[int, int]:
    """From the data's longest sequence: the longest that is scored, and the most that must be at once."""
    longest = max(longest, min(longest + spec.most_sampled, context_length(config) or 2**31))
    return longest, longest * max(1, len(spec.dataset_type.sequence_names))


def choose_limits(
    model: PreTrainedModel,
    compute: Compute,
    dtype: torch.dtype,
    ranks: Devices,
    longest: int,
    memory: float = 0,
) -> MicroBatchLimits:
    """By the device's whole memory and not by what is free, so that a resumed run splits its steps alike."""
    recompute, budget = compute.activation_checkpointing, compute.micro_batch_tokens
    if recompute is True and not model.supports_gradient_checkpointing:
        raise InputError("compute.activation_checkpointing: this model does not support it. Set it to auto.")
    held = held_bytes(model, compute, dtype, ranks)
    room = (
        _USABLE[ranks.device.type] * (memory or device_bytes(ranks.device)) * compute.gpus_per_worker - held
    )

    def most(recomputing: bool) -> int:
        tokens = max(1, int(room / bytes_per_token(model, dtype, longest, recomputing)))
        return ranks.min(tokens)

    optional = recompute == "auto" and model.supports_gradient_checkpointing
    if recompute == "auto":
        recompute = optional and most(False) < max(longest, 0 if budget == "auto" else budget)
    limit = max(most(recompute), longest) if budget == "auto" else budget
    enough = ENOUGH_TOKENS[ranks.device.type] if budget == "auto" else budget
    config = model.config.get_text_config()
    # Llama 4 scales a query by its place in the pack, not in its example, further in than the probe goes.
    if getattr(config, "attn_temperature_tuning", False):
        limit = min(limit, config.floor_scale - 1)
    return MicroBatchLimits(min(enough, limit), limit, recompute, optional)


def held_bytes(model: PreTrainedModel, compute: Compute, dtype: torch.dtype, ranks: Devices) -> float:
    """What a rank keeps on its device between steps."""
    weights = state = 0
    for parameter in model.parameters():
        count = getattr(parameter, "ds_numel", parameter.numel())
        size = dtype.itemsize if parameter.is_floating_point() else parameter.element_size()
        weights += count * size
        state += count * (16 - size) * parameter.requires_grad  # in fp32, with a gradient and two moments
    share = 0 if compute.offload and ranks.device.type == "cuda" else 1 / ranks.count
    return {"ddp": weights + state, "zero2": weights + state * share, "zero3": (weights + state) * share}[
        compute.strategy
    ]


def bytes_per_token(model: PreTrainedModel, dtype: torch.dtype, longest: int, recomputing: bool) -> int:
    """An estimate of what is kept for the backward pass, on the high side."""
    config = model.config.get_text_config()
    hidden, layers = getattr(config, "hidden_size", 1024), getattr(config, "num_hidden_layers", 32)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list | tuple) else inner
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * ((getattr(config, "moe_intermediate_size", None) or inner) + hidden)
    layer = (12 * hidden + 4 * inner) * dtype.itemsize + 4 * hidden * 4  # norms work in fp32
    if keeps_weights(config):
        layer += 3 * getattr(config, "num_attention_heads", 0) * longest * 4
    return int(layers * hidden * dtype.itemsize + 2 * layer if recomputing else layers * layer)


def device_bytes(device: torch.device) -> float:
    """A CPU worker's share of the memory is its share of the cores."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    total, cores = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), float(os.cpu_count() or 1)
    with suppress(OSError, ValueError):  # a container's limits, where it has any
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, quota / period)
    return total * min(1, torch.get_num_threads() / cores)


@cache  # once in a process, since a later call would keep a model for good
def exempt_imports_from_collection() -> None:
    """Accelerate collects garbage after each trial, and ZeRO-3 within one. Most objects are libraries'."""
    gc.collect()
    gc.freeze()


def keep_freed_memory() -> None:
    """glibc hands each freed tensor back to the system, and the next step then pays for every page again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)  # the most that it allows


def set_activation_checkpointing(model: PreTrainedModel, wanted: bool) -> None:
    active = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is too new
        if wanted and not active:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        elif active and not wanted:
            model.gradient_checkpointing_disable()
