"""What DeepSpeed's ZeRO stages have in common, and ZeRO-2.

DeepSpeed is imported where it is used: it is slow to load, and is installed on Linux only.
"""

import math
import os
from typing import Any, ClassVar

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from workers.data.packing.pack import Pack
from workers.engine.base import Engine, OptimizerState
from workers.engine.optimizers import MOMENTS
from workers.model.fused_lora import fuse
from workers.model.logprobs import ForwardConfig
from workers.sections import Compute

_BUCKET_ELEMENTS = 2**26  # DeepSpeed's own default is a buffer of 2 GB, however small the adapter


class ZeroEngine(Engine):
    lockstep = True
    stage: ClassVar[int]

    @classmethod
    def make_accelerator(cls, compute: Compute, use_gpu: bool, dtype: torch.dtype) -> Any:
        if not use_gpu:
            os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        # Otherwise it compiles a shared-memory kernel on CPUs, and fails where there is no compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero: dict[str, Any] = {"stage": cls.stage, "reduce_bucket_size": _BUCKET_ELEMENTS}
        for part in ["optimizer", *["param"] * cls.partitions_weights] * compute.offload:
            zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": use_gpu}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "zero_force_ds_cpu_optimizer": False,  # that one needs a compiler, and PyTorch's does not
            "zero_optimization": zero,
        }
        # `cpu=True` would turn DeepSpeed off; without a backend, every CPU rank thinks it is the first.
        accelerator = Accelerator(
            mixed_precision={torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "no"),
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
            kwargs_handlers=[InitProcessGroupKwargs(backend="nccl" if use_gpu else "gloo")],
        )
        # Accelerate tells transformers of ZeRO for good, which changes how it generates and saves.
        unset_hf_deepspeed_config()
        return accelerator

    @property
    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.ranks.accelerator.state.deepspeed_plugin.deepspeed_config
        return config

    def _prepare(self, fp16_scale: float) -> None:
        self._config["gradient_clipping"] = self.clip
        if self.dtype == torch.float16:
            self._config["fp16"] |= {
                "initial_scale_power": int(math.log2(fp16_scale)),
                "hysteresis": 1,
                "auto_cast": False,
            }
        self._engine, _ = self.ranks.accelerator.prepare(self.logprob_model, self.optimizer)

    def _make_room_for_moments(self, partitions: list[Tensor], steps: int) -> None:
        for flat in partitions:
            moments = {moment: torch.zeros_like(flat) for moment in MOMENTS}
            self.optimizer.state[flat] = {"step": torch.tensor(float(steps), device=flat.device), **moments}

    def score(self, pack: Pack, forward_config: ForwardConfig, chunks: int) -> Tensor:
        scores: Tensor = self._engine(pack, forward_config, chunks)
        return scores

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed averages over ranks, and steps inside the last backward.
        self.ranks.accelerator.sync_gradients = last
        self.ranks.accelerator.backward(loss * self.ranks.count)

    def finish_step(self) -> float:
        norm = float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf
        return norm if norm >= 0 else math.inf  # DeepSpeed writes -1 for a norm that is not finite

    @property
    def loss_scale(self) -> float:
        return float(self._engine.optimizer.loss_scale)

    def gather(self, parameter: nn.Parameter) -> Tensor:
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_get_full_fp32_param

        if parameter.requires_grad:
            whole: Tensor = safe_get_full_fp32_param(parameter)
            return whole.cpu()
        with GatheredParameters(parameter):
            return parameter.detach().to("cpu", copy=True)

    def gather_moments(self) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_optimizer_state

        return {
            f"{name}.{moment}": safe_get_full_optimizer_state(parameter, moment).cpu()
            for name, parameter in self.trainable.items()
            for moment in MOMENTS
        }


class Zero2Engine(ZeroEngine):
    """Every rank has the whole model. Gradients and optimizer state are partitioned."""

    stage = 2

    def _start(self, state: OptimizerState | None, fp16_scale: float) -> None:
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

        fuse(self.logprob_model)
        # DeepSpeed derives its fp32 master weights from the half-precision ones, which loses digits.
        exact = {parameter: parameter.data.to("cpu", copy=True) for parameter in self.trainable.values()}
        self._prepare(fp16_scale)
        for parameter, whole in exact.items():
            safe_set_full_fp32_param(parameter, whole)
        # Left to itself, it maps all groups' moments to their parameters when only the first has any.
        zero = self._engine.optimizer
        self._make_room_for_moments(zero.single_partition_of_fp32_groups, state.steps if state else 0)
        zero._lazy_init_hp_params_optimizer_state()
        if state:
            for name, parameter in self.trainable.items():
                for moment in MOMENTS:
                    safe_set_full_optimizer_state(parameter, state.moments[f"{name}.{moment}"], moment)
