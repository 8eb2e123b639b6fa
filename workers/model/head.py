"""From hidden states to the log-probabilities of targets, without keeping any logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workers.data.pack import Targets

Head = Callable[[Tensor], Tensor]  # hidden states → logits


def log_probabilities(logits: Tensor, targets: Targets) -> Tensor:
    return _scores(_spread(logits, targets), targets)


def _spread(logits: Tensor, targets: Targets) -> Tensor:
    """Every token's log-probability."""
    wide = logits.float()
    return (wide if targets.temperature is None else wide / targets.temperature[:, None]).log_softmax(-1)


def _scores(spread: Tensor, targets: Targets) -> Tensor:
    own = spread.gather(-1, targets.token[:, None])[:, 0]
    return torch.stack([own, spread.mean(-1)], 1) if targets.with_mean else own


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
    def forward(context: Any, hidden: Tensor, targets: Targets, head: Head) -> Tensor:
        with torch.enable_grad():
            logits = head(leaf := hidden.detach().requires_grad_())

        def slope(of_logits: Tensor) -> Tensor:
            (of_hidden,) = torch.autograd.grad(logits, leaf, of_logits.to(logits.dtype), retain_graph=True)
            return of_hidden if targets.temperature is None else of_hidden / targets.temperature[:, None]

        scores = _scores(spread := _spread(logits.detach(), targets), targets)
        # A loss's slope is p, less what it aims at: an even spread for the mean, and one-hot for the target.
        spread.exp_()
        of_mean = [slope(spread - 1 / spread.shape[-1])] if targets.with_mean else []
        own = scores[:, :1] if targets.with_mean else scores[:, None]
        context.save_for_backward(slope(spread.scatter_(-1, targets.token[:, None], own.expm1())), *of_mean)
        return scores

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        first, *others = slopes = context.saved_tensors
        columns = -gradients[0].reshape(len(first), len(slopes))
        total = first * columns[:, :1]
        return (total + others[0] * columns[:, 1:] if others else total).to(first.dtype), None, None
