"""DeepSpeed ZeRO, stages 2 and 3. DeepSpeed is imported on use: it is slow to load, and only for Linux."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import Tensor, nn

from workers.compat.deepspeed import (
    allocate_adam_state,
    cast_parameter,
    disable_shm_kernel,
    is_partitioned,
    local_shard,
)
from workers.compat.peft import dora_dependencies
from workers.compat.transformers import unset_deepspeed_config, zero3_init
from workers.data.packing.pack import Pack
from workers.engine.base import Engine, OptimizerState
from workers.engine.optimizers import MOMENTS
from workers.errors import RunError
from workers.model.logprobs import ForwardConfig

_BUCKET_ELEMENTS = 2**26  # DeepSpeed's own default is a buffer of 2 GB, however small the adapter


def deepspeed_accelerator(stage: int, offload: bool, use_gpu: bool, dtype: torch.dtype) -> Accelerator:
    if not use_gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    disable_shm_kernel()
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": _BUCKET_ELEMENTS}
    if offload:
        for key in ["offload_optimizer", "offload_param"] if stage == 3 else ["offload_optimizer"]:
            zero[key] = {"device": "cpu", "pin_memory": use_gpu}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "zero_force_ds_cpu_optimizer": False,  # that one needs a compiler, and PyTorch's does not
        "zero_optimization": zero,
    }
    # `cpu=True` would turn DeepSpeed off; without a backend, every CPU rank thinks it is rank 0.
    accelerator = Accelerator(
        mixed_precision={torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "no"),
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        kwargs_handlers=[InitProcessGroupKwargs(backend="nccl" if use_gpu else "gloo")],
    )
    unset_deepspeed_config()  # which Accelerate has just set for the whole process
    return accelerator


def partitioned_loading(accelerator: Accelerator, trains_base: bool) -> AbstractContextManager[None]:
    config = copy.deepcopy(accelerator.state.deepspeed_plugin.deepspeed_config)
    if trains_base:  # its weights load in fp32, to become the master weights
        config |= {"bf16": {"enabled": False}, "fp16": {"enabled": False}}
    return zero3_init(config)


class Zero2Engine(Engine):
    """Partitions gradients and optimizer state. Every rank has all the weights."""

    zero_stage = 2
    lockstep = True

    def _setup(self, state: OptimizerState | None, fp16_scale: float) -> None:
        from deepspeed import utils

        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self.partitions_weights:  # there, those two fail on sizes that the worker count does not divide
            set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        # DeepSpeed derives its fp32 master weights from the half-precision ones, which loses digits.
        master_weights = {
            p: (local_shard(p) if is_partitioned(p) else self._shard(p.data)).to("cpu", copy=True)
            for p in self.trainable.values()
        }
        config = self.ranks.accelerator.state.deepspeed_plugin.deepspeed_config
        config["gradient_clipping"] = self.max_grad_norm
        if self.dtype == torch.float16:
            scale_power = int(math.log2(fp16_scale))
            config["fp16"] |= {"initial_scale_power": scale_power, "hysteresis": 1, "auto_cast": False}
        self._prepare(config)
        for parameter, weight in master_weights.items():
            set_weight(parameter, weight)
        # Left to itself, ZeRO-2 links all groups' moments to their parameters when only the first has any.
        if state or not self.partitions_weights:
            allocate_adam_state(self._deepspeed, state.steps if state else 0)
        if state:
            for name, parameter in self.trainable.items():
                for moment in MOMENTS:
                    set_moment(parameter, self._shard(state.moments[f"{name}.{moment}"]), moment)

    def _prepare(self, config: dict[str, Any]) -> None:
        self._deepspeed, _ = self.ranks.accelerator.prepare(self.logprob_model, self.optimizer)

    def _shard(self, tensor: Tensor) -> Tensor:
        """The part of a whole weight or moment that this rank hands to DeepSpeed."""
        return tensor

    def logprobs(self, pack: Pack, forward_config: ForwardConfig, chunks: int) -> Tensor:
        logprobs: Tensor = self._deepspeed(pack, forward_config, chunks)
        return logprobs

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed averages over ranks, and steps inside the last backward.
        self.ranks.accelerator.sync_gradients = last
        self.ranks.accelerator.backward(loss * self.ranks.count)

    def finish_step(self) -> float:
        norm = (
            float(self._deepspeed.get_global_grad_norm()) if self._deepspeed.was_step_applied() else math.inf
        )
        return norm if norm >= 0 else math.inf  # DeepSpeed writes -1 for a norm that is not finite

    @property
    def loss_scale(self) -> float:
        return float(self._deepspeed.optimizer.loss_scale)

    def gather(self, parameter: nn.Parameter) -> Tensor:
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_get_full_fp32_param

        if parameter.requires_grad:
            master_weight: Tensor = safe_get_full_fp32_param(parameter)
            return master_weight.cpu()
        with GatheredParameters(parameter):
            return parameter.detach().to("cpu", copy=True)

    def gather_moments(self) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_optimizer_state

        return {
            f"{name}.{moment}": safe_get_full_optimizer_state(parameter, moment).cpu()
            for name, parameter in self.trainable.items()
            for moment in MOMENTS
        }


class Zero3Engine(Zero2Engine):
    """Partitions the weights as well, from the moment that they load."""

    zero_stage = 3
    partitions_weights = True

    def _prepare(self, config: dict[str, Any]) -> None:
        from deepspeed.runtime.zero import register_external_parameter

        # Only vectors stay whole on every rank.
        hidden_size = getattr(self.text_config, "hidden_size", 0)
        config["zero_optimization"]["stage3_param_persistence_threshold"] = hidden_size
        # DeepSpeed neither casts nor moves anything in a model that is already partitioned.
        for parameter in self.trainable.values():
            cast_parameter(parameter, self.dtype)
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        super()._prepare(config)
        if not all(map(is_partitioned, self.model.parameters())):
            raise RunError("DeepSpeed did not partition the model.")
        for module, parameter in _external_parameters(self.model):
            register_external_parameter(module, parameter)

    def _shard(self, tensor: Tensor) -> Tensor:
        padded = nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.ranks.count))
        return padded.chunk(self.ranks.count)[self.ranks.rank]

    def _local_weights(self) -> list[Tensor]:
        self._deepspeed.empty_partition_cache()  # or a weight that is still gathered would keep its old value
        return super()._local_weights()

    def close(self) -> None:
        self._deepspeed.empty_partition_cache()
        super().close()


def _external_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Pairs modules with weights that they read from others, which DeepSpeed would not gather for them."""
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):  # a mixer, as in Mamba
            yield from ((module, p) for child in module.children() for p in child.parameters(recurse=False))
        yield from dora_dependencies(module)
