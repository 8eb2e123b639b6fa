"""The optimizers that `train.optimizer` names."""

import torch
from torch import nn

from workers.compat.deepspeed import full_shape
from workers.sections import Train

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(model: nn.Module, train: Train) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [p for p in trainable if len(full_shape(p)) > 1]
    vectors = [p for p in trainable if len(full_shape(p)) <= 1]  # biases and norms, which do not decay
    decays = [(matrices, train.weight_decay), (vectors, 0.0)]
    groups = [{"params": params, "weight_decay": decay} for params, decay in decays if params]
    betas = (train.betas[0], train.betas[1])
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, train.lr, betas, fused=True)
    from workers.compat.bitsandbytes import EightBitAdamW

    return EightBitAdamW(model, groups, train.lr, betas, paged=train.optimizer == "paged_adamw_8bit")
