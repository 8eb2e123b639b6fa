"""DeepSpeed's internals. It is imported only where needed: it is slow to load, and only for Linux."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def is_partitioned(parameter: Tensor) -> bool:
    """Tells whether ZeRO-3 has split the parameter across ranks, leaving an empty tensor in its place."""
    return hasattr(parameter, "ds_tensor")


def local_shard(parameter: Tensor) -> Tensor:
    """This rank's slice of a partitioned parameter, or all of any other."""
    return getattr(parameter, "ds_tensor", parameter)


def full_shape(parameter: nn.Parameter) -> torch.Size:
    """The shape of the whole parameter, even if it is partitioned."""
    return getattr(parameter, "ds_shape", parameter.shape)


def cast_parameter(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Casts in place. `Module.to` would miss the shard of a partitioned parameter."""
    for tensor in (parameter, local_shard(parameter)):
        tensor.data = tensor.data.to(dtype)


def disable_shm_kernel() -> None:
    """Keeps DeepSpeed from compiling a shared-memory kernel on CPUs, which fails without a compiler."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allocate_adam_state(engine: "DeepSpeedEngine", steps: int) -> None:
    """Creates zeroed moments before the first step, so that DeepSpeed's `safe_set_*` can fill them."""
    zero, stage3 = engine.optimizer, engine.zero_optimization_stage() == 3
    for flat in zero.fp32_partitioned_groups_flat if stage3 else zero.single_partition_of_fp32_groups:
        moments = {"exp_avg": torch.zeros_like(flat), "exp_avg_sq": torch.zeros_like(flat)}
        zero.optimizer.state[flat] = {"step": torch.tensor(float(steps), device=flat.device), **moments}
    if not stage3:
        zero._lazy_init_hp_params_optimizer_state()  # links each parameter to its slice of the moments
