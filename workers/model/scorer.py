"""Per-token log-probabilities of a pack, with logits only where there is a target."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workers.data.pack import Pack

CHUNK_LOGITS = 2**26  # 256 MB in fp32


@dataclass(frozen=True)
class Route:
    """The short cuts that are safe for a model."""

    packed: bool  # several sequences in one forward pass
    chunked: bool  # logits a chunk at a time


class Scorer(nn.Module):
    """Wraps the model so that everything which touches its weights is one forward call, as ZeRO needs."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.text_config = network.config.get_text_config()

    def chunks_for(self, targets: int, route: Route) -> int:
        return max(1, -(-targets * int(self.text_config.vocab_size) // CHUNK_LOGITS)) if route.chunked else 1

    def forward(self, pack: Pack, packed: bool, chunks: int) -> Tensor:
        """The fp32 log-probability of each of the pack's targets."""
        position, token = pack.targets.position, pack.targets.token
        if packed or len(pack.spans) == 1:
            return self._score(pack.tokens, pack.positions, position, token, chunks)
        scores = []
        for start, end in pack.spans:
            own = (position >= start) & (position < end)
            span = pack.tokens[start:end], pack.positions[start:end]
            scores.append(self._score(*span, position[own] - start, token[own], chunks))
        return torch.cat(scores)

    def _score(self, tokens: Tensor, positions: Tensor, at: Tensor, targets: Tensor, chunks: int) -> Tensor:
        """The first chunk goes through the model's own head and whatever it does to the logits.

        The other chunks are recomputed during backward, so at most two chunks of logits are ever alive.
        """
        at_chunks, target_chunks = at.tensor_split(chunks), targets.tensor_split(chunks)
        hidden: list[Tensor] = []

        def select(_head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            hidden.append(inputs[0])
            return (inputs[0][:, at_chunks[0]],)

        # transformers keeps sequences apart by their positions, if given neither a mask nor a cache.
        with self.network.get_output_embeddings().register_forward_pre_hook(select, prepend=True):
            logits = self.network(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False
            ).logits
        if not hidden:  # the model used the head's weight without calling it
            return _log_probabilities(logits[0, at], targets)
        scores = [_log_probabilities(logits[0], target_chunks[0])]
        for rows, wanted in zip(at_chunks[1:], target_chunks[1:], strict=True):
            scores.append(checkpoint(self._head_chunk, hidden[0][0, rows], wanted, use_reentrant=False))
        return torch.cat(scores)

    def _head_chunk(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The usual things done to logits. The probe finds out whether they are right for this model."""
        logits = self.network.get_output_embeddings()(hidden)
        if scale := getattr(self.text_config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self.text_config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.text_config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return _log_probabilities(logits, targets)


def _log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")
