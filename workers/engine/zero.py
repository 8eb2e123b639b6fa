"""DeepSpeed ZeRO, stages 2 and 3. DeepSpeed is imported on use: it is slow to load, and only for Linux."""

import math
import os
from typing import Any, cast

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import Tensor, nn

from workers.compat import deepspeed as compat
from workers.compat.peft import dora_dependencies, keep_update_factored, stack_dependencies
from workers.compat.transformers import unset_deepspeed_config
from workers.data.packing.pack import Pack
from workers.engine.base import MOMENTS, Engine, OptimizerState
from workers.errors import RunError
from workers.model.logprobs import ForwardConfig


def deepspeed_accelerator(stage: int, offload: bool, use_gpu: bool, dtype: torch.dtype) -> Accelerator:
    if not use_gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    compat.disable_shm_kernel()
    # The default bucket takes 2 GB, however small the adapter.
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": 2**26}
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
        master_weights = {p: self._shard(p).detach().to("cpu", copy=True) for p in self.trainable.values()}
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
            compat.allocate_adam_state(self._deepspeed, state.steps if state else 0)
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
        return cast(Tensor, self._deepspeed(pack, forward_config, chunks))

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed averages over ranks, and steps inside the last backward.
        self.ranks.accelerator.sync_gradients = last
        self.ranks.accelerator.backward(loss * self.ranks.count)

    def finish_step(self) -> float:
        stepped = self._deepspeed.was_step_applied()
        norm = float(self._deepspeed.get_global_grad_norm()) if stepped else math.inf
        return norm if norm >= 0 else math.inf  # DeepSpeed writes -1 for a norm that is not finite

    @property
    def loss_scale(self) -> float:
        return float(self._deepspeed.optimizer.loss_scale)

    def gather(self, parameter: nn.Parameter) -> Tensor:
        from deepspeed import utils, zero

        if parameter.requires_grad:  # from its master weight
            return cast(Tensor, utils.safe_get_full_fp32_param(parameter)).cpu()
        with zero.GatheredParameters(parameter):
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
            compat.cast_parameter(parameter, self.dtype)
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        super()._prepare(config)
        if not all(map(compat.is_partitioned, self.model.parameters())):
            raise RunError("DeepSpeed did not partition the model.")
        # DeepSpeed would not gather the weights that a module reads from another without calling it.
        for module in self.model.modules():
            keep_update_factored(module)
            reads = [*dora_dependencies(module), *stack_dependencies(module)]
            if any(isinstance(child, nn.Conv1d) for child in module.children()):  # a mixer, as in Mamba
                reads += [(module, p) for child in module.children() for p in child.parameters(recurse=False)]
            for reader, parameter in reads:
                register_external_parameter(reader, parameter)

    def _shard(self, tensor: Tensor) -> Tensor:
        if compat.is_partitioned(tensor):
            return compat.local_shard(tensor)
        padded = nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.ranks.count))
        return padded.chunk(self.ranks.count)[self.ranks.rank]

    def _local_weights(self) -> list[Tensor]:
        self._deepspeed.empty_partition_cache()  # or a weight that is still gathered would keep its old value
        return super()._local_weights()

    def close(self) -> None:
        self._deepspeed.empty_partition_cache()
        super().close()
