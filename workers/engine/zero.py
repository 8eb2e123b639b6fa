"""DeepSpeed ZeRO-3: weights, gradients and optimizer state are partitioned over the ranks.

DeepSpeed is imported where it is used: it is slow to load, and is installed on Linux only.
"""

import math
import os
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from workers.data.pack import Pack
from workers.engine.base import MOMENTS, Engine, OptimizerState
from workers.errors import RunError
from workers.model.scorer import Route


class ZeroEngine(Engine):
    lockstep = True

    @staticmethod
    def make_accelerator(use_gpu: bool, dtype: torch.dtype) -> Any:
        if not use_gpu:
            os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        # Otherwise it compiles a shared-memory kernel on CPUs, and fails where there is no compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "zero_optimization": {"stage": 3},
        }
        # `cpu=True` would turn DeepSpeed off; without a backend, every CPU rank thinks it is the first.
        accelerator = Accelerator(
            mixed_precision={torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "no"),
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
            kwargs_handlers=[InitProcessGroupKwargs(backend="nccl" if use_gpu else "gloo")],
        )
        # Accelerate tells transformers to partition models as they load; `_start` needs them whole.
        unset_hf_deepspeed_config()
        return accelerator

    def _start(self, state: OptimizerState | None, fp16_scale: float) -> None:
        from deepspeed.runtime.zero import register_external_parameter
        from deepspeed.utils import safe_set_local_fp32_param

        config = self.ranks.accelerator.state.deepspeed_plugin.deepspeed_config
        config["gradient_clipping"] = self.clip
        # Only vectors stay whole on every rank.
        hidden_size = getattr(self.scorer.text_config, "hidden_size", 0)
        config["zero_optimization"]["stage3_param_persistence_threshold"] = hidden_size
        if self.dtype == torch.float16:
            config["fp16"] |= {
                "initial_scale_power": int(math.log2(fp16_scale)),
                "hysteresis": 1,
                "auto_cast": False,
            }

        # DeepSpeed derives its fp32 master weights from the half-precision ones, which loses digits.
        exact = {parameter: self._own_part(parameter.data) for parameter in self.trainable.values()}
        for parameter in exact:  # DeepSpeed casts nothing once an earlier trial has partitioned the base
            parameter.data = parameter.data.to(self.dtype)
        self._engine, _ = self.ranks.accelerator.prepare(self.scorer, self.optimizer)
        if not all(hasattr(parameter, "ds_tensor") for parameter in self.scorer.parameters()):
            raise RunError("DeepSpeed did not partition the model.")
        # Convolutional and state-space mixers read their children's weights without calling them.
        for module in self.scorer.modules():
            if any(isinstance(child, nn.Conv1d) for child in module.children()):
                for parameter in (p for child in module.children() for p in child.parameters(recurse=False)):
                    register_external_parameter(module, parameter)
        for parameter, part in exact.items():
            safe_set_local_fp32_param(parameter, part)
        if state:
            self._restore(state)

    def _restore(self, state: OptimizerState) -> None:
        from deepspeed.utils import safe_set_local_optimizer_state

        for flat in self._engine.optimizer.fp32_partitioned_groups_flat:
            moments = {moment: torch.zeros_like(flat) for moment in MOMENTS}
            self.optimizer.state[flat] = {"step": torch.tensor(float(state.steps)), **moments}
        for name, parameter in self.trainable.items():
            for moment in MOMENTS:
                part = self._own_part(state.moments[f"{name}.{moment}"])
                safe_set_local_optimizer_state(parameter, part, moment)

    def _own_part(self, whole: Tensor) -> Tensor:
        """DeepSpeed's `safe_set_full_*` fail on sizes that the worker count does not divide."""
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.ranks.count))
        return padded.chunk(self.ranks.count)[self.ranks.rank].clone()

    def score(self, pack: Pack, route: Route, chunks: int) -> Tensor:
        scores: Tensor = self._engine(pack, route, chunks)
        return scores

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed averages over ranks, and steps inside the last backward.
        self.ranks.accelerator.sync_gradients = last
        self.ranks.accelerator.backward(loss * self.ranks.count)

    def finish_step(self) -> float:
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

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

    def _gather_moment(self, parameter: nn.Parameter, moment: str) -> Tensor:
        from deepspeed.utils import safe_get_full_optimizer_state

        whole: Tensor = safe_get_full_optimizer_state(parameter, moment)
        return whole.cpu()

    def close(self) -> None:
        self._engine.empty_partition_cache()
        super().close()
