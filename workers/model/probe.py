"""Finds the fastest route that agrees with the model's own forward pass. No architecture is trusted."""

from dataclasses import replace

import torch
from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.pack import make_pack
from workers.engine.base import Engine
from workers.errors import InputError, RunError
from workers.model.scorer import Route

_LENGTH = 12
# Largest change in a log-probability: (from the model's own pass, when only the neighbour changes).
# The second can be tight in any precision, because both passes do the same arithmetic.
_FULL_PRECISION = (1e-3, 1e-4)
_HALF_PRECISION = (0.5, 0.05)


def choose_route(engine: Engine, packing: str, longest: int) -> tuple[Route, list[str]]:
    """The route, and a note for each short cut that is not safe. Every rank runs the same probe."""
    tolerance, leak_tolerance = _FULL_PRECISION if engine.dtype == torch.float32 else _HALF_PRECISION
    subject, neighbour, other_neighbour = _random_examples(engine)
    alone = make_pack([subject], engine.device)

    def beside(first: Example) -> Tensor:
        pack = make_pack([first, subject], engine.device)
        # Some rotary embeddings switch on the pack's largest position, so make it the data's largest.
        positions = pack.positions.clone()
        positions[:_LENGTH] += max(0, longest - _LENGTH)
        return engine.score(replace(pack, positions=positions), True, 1)[_LENGTH - 1 :]

    def differ(one: Tensor, other: Tensor, limit: float) -> bool:
        return engine.ranks.any(not (one - other).abs().max().item() <= limit)

    with engine.evaluating():
        logits = engine.scorer.network(input_ids=alone.tokens[None], use_cache=False).logits[0, :-1]
        own = logits.float().log_softmax(-1).gather(-1, alone.tokens[1:, None])[:, 0]
        if engine.ranks.any(not own.isfinite().all()):
            raise InputError(
                f"model.dtype: in {engine.dtype}, the model's output is not finite before any training. "
                "Set model.dtype: fp32, or check its weights."
            )
        if differ(engine.score(alone, False, 1), own, tolerance):
            raise RunError(
                "The model's own forward pass cannot be reproduced, so it cannot be trained safely."
            )
        chunked = not differ(engine.score(alone, False, 3), own, tolerance)
        packed = packing != "none"
        if packed:
            scores = beside(neighbour)
            packed = not (
                differ(scores, own, tolerance) or differ(scores, beside(other_neighbour), leak_tolerance)
            )

    notes = [] if chunked else ["This model alters its logits in its own way, so they are not chunked."]
    if not packed and packing == "flat":
        raise InputError("compute.packing: in this model, packed examples affect each other. Set it to auto.")
    if not packed and packing == "auto":
        notes.append("In this model, packed examples would affect each other, so each runs alone.")
    return Route(packed, chunked), notes


def _random_examples(engine: Engine) -> list[Example]:
    # Low ids, because the high ones tend to be markers for images and the like.
    ordinary = max(2, engine.scorer.text_config.vocab_size // 2)
    rows = torch.randint(ordinary, (3, _LENGTH), generator=torch.Generator().manual_seed(0))
    return [Example((TokenSequence.of(row.tolist(), [1.0] * _LENGTH),)) for row in rows]
