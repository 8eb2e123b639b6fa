"""From hidden states to the log-probabilities of targets, without keeping any logits."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from workers.data.packing.pack import Pack, Targets
from workers.model.attention import attending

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


def usual_head(model: PreTrainedModel) -> Head:
    """With the usual things done to logits. The probe finds out whether they are right for this model."""
    config = model.config.get_text_config()

    def head(hidden: Tensor) -> Tensor:
        logits: Tensor = model.get_output_embeddings()(hidden)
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


CHUNK_LOGITS = 2**26  # 256 MB in fp32
_CPU_CHUNK_ROWS = 160  # more are no faster there

Packing = Literal["tree", "flat", "none"]


@dataclass(frozen=True)
class ForwardConfig:
    """The short cuts that are safe for a model."""

    packing: Packing
    chunked: bool  # logits a chunk at a time


def chunk_rows(vocabulary: int, on_cpu: bool) -> int:
    """How many tokens get their logits at once."""
    rows = max(1, CHUNK_LOGITS // vocabulary)
    return min(rows, _CPU_CHUNK_ROWS) if on_cpu else rows


class LogProbModel(nn.Module):
    """Wraps the model so that everything which touches its weights is one forward call, as ZeRO needs."""

    def __init__(self, model: PreTrainedModel, partitioned: bool = False) -> None:
        super().__init__()
        self.model = model
        self.text_config = model.config.get_text_config()
        self._head = usual_head(model)
        # ZeRO would take a gradient that is computed inside the forward pass for the step's backward pass.
        trained = any(parameter.requires_grad for parameter in model.get_output_embeddings().parameters())
        self._head_is_frozen = not (trained or partitioned)

    def chunks_for(self, pack: Pack, forward_config: ForwardConfig) -> int:
        rows = chunk_rows(int(self.text_config.vocab_size), pack.tokens.is_cpu)
        return max(1, -(-len(pack.targets) // rows)) if forward_config.chunked else 1

    def forward(self, pack: Pack, forward_config: ForwardConfig, chunks: int) -> Tensor:
        """The fp32 log-probability of each of the pack's targets."""
        targets = pack.targets
        inputs = {"input_ids": pack.tokens[None], "position_ids": pack.positions[None]}
        if not pack.seen and (forward_config.packing != "none" or len(pack.tree.branches) == 1):
            # Given no mask, transformers keeps sequences apart by their positions. A tree needs its own rule.
            tree = forward_config.packing == "tree"
            mask = {"attention_mask": torch.ones_like(inputs["input_ids"])} if tree else {}
            with attending(pack.tree) if tree else nullcontext():
                return self._score(inputs | mask, targets, chunks, forward_config.chunked)
        scores = []
        for number, (start, end) in enumerate(pack.tree.branches):
            own = targets[(targets.position >= start) & (targets.position < end)]
            span = {name: tensor[:, start:end] for name, tensor in inputs.items()}
            if pack.seen:  # the model finds the positions itself, since an image's may be a grid
                span = {"input_ids": span["input_ids"]} | pack.seen[number]
            scores.append(
                self._score(span, replace(own, position=own.position - start), chunks, forward_config.chunked)
            )
        return torch.cat(scores)

    def _score(self, inputs: dict[str, Tensor], targets: Targets, chunks: int, chunked: bool) -> Tensor:
        """The model's own head, with whatever it does to logits, gets all rows, the first chunk, or none."""
        at = targets.position
        pieces = [targets[a:b] for a, b in pairwise([0, *accumulate(map(len, at.tensor_split(chunks)))])]
        own = targets[:0] if chunked and self._head_is_frozen else pieces.pop(0)
        hidden: list[Tensor] = []

        def select(_head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            hidden.append(arguments[0])
            return (arguments[0].index_select(1, own.position),)

        with self.model.get_output_embeddings().register_forward_pre_hook(select, prepend=True):
            logits = self.model(**inputs, use_cache=False).logits
        if not hidden:  # the model used the head's weight without calling it
            return log_probabilities(logits[0, at], targets)
        scores = [log_probabilities(logits[0], own)] if len(own) or not pieces else []
        # Not by indexing, whose gradient adds up a shared token's targets in no fixed order.
        states = hidden[0][0].index_select(0, at[len(own) :]).split([len(piece) for piece in pieces])
        scores += [self._chunk(state, piece) for state, piece in zip(states, pieces, strict=True)]
        return torch.cat(scores)

    def _chunk(self, hidden: Tensor, targets: Targets) -> Tensor:
        def plainly(states: Tensor) -> Tensor:
            return log_probabilities(self._head(states), targets)

        if not torch.is_grad_enabled():
            return plainly(hidden)
        scores: Tensor = (
            FrozenHead.apply(hidden, targets, self._head)  # type: ignore[no-untyped-call]
            if self._head_is_frozen
            else checkpoint(plainly, hidden, use_reentrant=False)
        )
        return scores
