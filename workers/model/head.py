"""From hidden states to the log-probabilities of targets, without keeping any logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Head = Callable[[Tensor], Tensor]  # hidden states → logits


def log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def usual_head(network: Any) -> Head:
    """With the usual things done to logits. The probe finds out whether they are right for this model."""
    config = network.config.get_text_config()

    def head(hidden: Tensor) -> Tensor:
        logits: Tensor = network.get_output_embeddings()(hidden)
        if scale := getattr(config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    return head


class FrozenHead(torch.autograd.Function):
    """A target's score depends on one hidden state, so its gradient is that small, and can be found at once.

    The logits are then neither kept nor computed again, whatever the objective does with the scores.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
        with torch.enable_grad():
            logits = head(leaf := hidden.detach().requires_grad_())
        spread = logits.detach().float().log_softmax(-1)
        scores = spread.gather(-1, targets[:, None])[:, 0]
        spread.exp_().scatter_(-1, targets[:, None], scores.expm1()[:, None])  # the loss's slope: p - one-hot
        context.save_for_backward(*torch.autograd.grad(logits, leaf, spread.to(logits.dtype)))
        return scores

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = context.saved_tensors
        return (slope * -gradients[0][:, None]).to(slope.dtype), None, None
