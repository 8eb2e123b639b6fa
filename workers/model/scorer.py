"""Per-token log-probabilities of a pack, with logits only where there is a target."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workers.data.pack import Pack, Targets
from workers.model.attention import attending
from workers.model.head import FrozenHead, log_probabilities, usual_head

CHUNK_LOGITS = 2**26  # 256 MB in fp32
_CPU_CHUNK_ROWS = 160  # more are no faster there

Packing = Literal["tree", "flat", "none"]


@dataclass(frozen=True)
class Route:
    """The short cuts that are safe for a model."""

    packing: Packing
    chunked: bool  # logits a chunk at a time


def chunk_rows(vocabulary: int, on_cpu: bool) -> int:
    """How many tokens get their logits at once."""
    rows = max(1, CHUNK_LOGITS // vocabulary)
    return min(rows, _CPU_CHUNK_ROWS) if on_cpu else rows


class Scorer(nn.Module):
    """Wraps the model so that everything which touches its weights is one forward call, as ZeRO needs."""

    def __init__(self, network: Any, partitioned: bool = False) -> None:
        super().__init__()
        self.network = network
        self.text_config = network.config.get_text_config()
        self._head = usual_head(network)
        # ZeRO would take a gradient that is computed inside the forward pass for the step's backward pass.
        trained = any(parameter.requires_grad for parameter in network.get_output_embeddings().parameters())
        self._head_is_frozen = not (trained or partitioned)

    def chunks_for(self, pack: Pack, route: Route) -> int:
        rows = chunk_rows(int(self.text_config.vocab_size), pack.tokens.is_cpu)
        return max(1, -(-len(pack.targets) // rows)) if route.chunked else 1

    def forward(self, pack: Pack, route: Route, chunks: int) -> Tensor:
        """The fp32 log-probability of each of the pack's targets."""
        targets = pack.targets
        inputs = {"input_ids": pack.tokens[None], "position_ids": pack.positions[None]}
        if not pack.seen and (route.packing != "none" or len(pack.tree.branches) == 1):
            # Given no mask, transformers keeps sequences apart by their positions. A tree needs its own rule.
            tree = route.packing == "tree"
            mask = {"attention_mask": torch.ones_like(inputs["input_ids"])} if tree else {}
            with attending(pack.tree) if tree else nullcontext():
                return self._score(inputs | mask, targets, chunks, route.chunked)
        scores = []
        for number, (start, end) in enumerate(pack.tree.branches):
            own = targets[(targets.position >= start) & (targets.position < end)]
            span = {name: tensor[:, start:end] for name, tensor in inputs.items()}
            if pack.seen:  # the model finds the positions itself, since an image's may be a grid
                span = {"input_ids": span["input_ids"]} | pack.seen[number]
            scores.append(
                self._score(span, replace(own, position=own.position - start), chunks, route.chunked)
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

        with self.network.get_output_embeddings().register_forward_pre_hook(select, prepend=True):
            logits = self.network(**inputs, use_cache=False).logits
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
