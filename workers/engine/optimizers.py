"""The optimizers that `train.optimizer` names, and their state as named tensors."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workers.compat.deepspeed import full_shape
from workers.sections import Train

MOMENTS = ("exp_avg", "exp_avg_sq")
_EIGHT_BIT_STATE = ("state1", "state2", "absmax1", "absmax2")  # the two moments, and each block's scale


def make_optimizer(model: nn.Module, train: Train) -> Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if len(full_shape(p)) > 1], "weight_decay": train.weight_decay},
        {
            "params": [p for p in trainable if len(full_shape(p)) <= 1],
            "weight_decay": 0.0,
        },  # biases and norms
    ]
    groups = [group for group in groups if group["params"]]
    betas = (train.betas[0], train.betas[1])
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, train.lr, betas, fused=True)
    from workers.compat.bitsandbytes import EightBitAdamW

    return EightBitAdamW(model, groups, train.lr, betas, paged=train.optimizer == "paged_adamw_8bit")


def named_moments(optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": optimizer.state[parameter][key].cpu()
        for name, parameter in parameters.items()
        for key in (*MOMENTS, *_EIGHT_BIT_STATE)
        if key in optimizer.state[parameter]
    }


def load_moments(
    optimizer: Optimizer, parameters: dict[str, nn.Parameter], moments: dict[str, Tensor], steps: int
) -> None:
    if hasattr(optimizer, "allocate_state"):  # 8-bit state may have to be in paged memory
        optimizer.allocate_state(steps)
    for name, parameter in parameters.items():
        state = optimizer.state[parameter]
        if isinstance(optimizer, torch.optim.AdamW):
            state["step"] = torch.tensor(float(steps), device=parameter.device)
            state |= {key: moments[f"{name}.{key}"].to(parameter.device) for key in MOMENTS}
        for key in state.keys() & _EIGHT_BIT_STATE:
            state[key].copy_(moments[f"{name}.{key}"])
