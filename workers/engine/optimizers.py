"""The kinds of `train.optimizer`, and their state as named tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from workers.sections import Train

MOMENTS = ("exp_avg", "exp_avg_sq")
_EIGHT_BIT_STATE = ("state1", "state2", "absmax1", "absmax2")  # the two moments, and each block's scale

Named = dict[str, nn.Parameter]


def make_optimizer(model: nn.Module, train: Train) -> Any:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if _dimensions(p) > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in trained if _dimensions(p) <= 1], "weight_decay": 0.0},  # biases and norms
    ]
    groups, betas = [group for group in groups if group["params"]], (train.betas[0], train.betas[1])
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, train.lr, betas, fused=True)
    from workers.engine.adamw_8bit import EightBitAdamW

    return EightBitAdamW(model, groups, train.lr, betas, paged=train.optimizer == "paged_adamw_8bit")


def _dimensions(parameter: nn.Parameter) -> int:
    """A partitioned parameter is an empty vector that remembers its shape."""
    return len(getattr(parameter, "ds_shape", parameter.shape))


def whole_state(optimizer: Any, parameters: Named) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": optimizer.state[parameter][key].cpu()
        for name, parameter in parameters.items()
        for key in (*MOMENTS, *_EIGHT_BIT_STATE)
        if key in optimizer.state[parameter]
    }


def restore_state(optimizer: Any, parameters: Named, tensors: dict[str, Tensor], steps: int) -> None:
    for name, parameter in parameters.items():
        if isinstance(optimizer, torch.optim.AdamW):
            moments = {moment: tensors[f"{name}.{moment}"].to(parameter.device) for moment in MOMENTS}
            step = torch.tensor(float(steps), device=parameter.device)
            optimizer.state[parameter] = {"step": step, **moments}
        else:
            state = optimizer.state_at(parameter, steps)
            for key in state.keys() & _EIGHT_BIT_STATE:
                state[key].copy_(tensors[f"{name}.{key}"])
