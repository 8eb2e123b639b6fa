"""Fits a step's examples to the hardware. Nothing here changes the result, only its cost."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.data.example import Example, TokenSequence


@dataclass(frozen=True)
class Targets:
    """What to score, an entry per trained token. One position may have several."""

    position: Tensor  # in the pack, of the token that makes the prediction
    token: Tensor
    weight: Tensor
    sequence: Tensor  # counted over the pack's examples, in order


@dataclass(frozen=True)
class Pack:
    """One micro-batch: sequences back to back, without padding."""

    tokens: Tensor
    positions: Tensor
    spans: tuple[tuple[int, int], ...]  # a token attends to the earlier tokens of its own span
    targets: Targets


def make_pack(examples: list[Example], device: torch.device) -> Pack:
    sequences = [sequence for example in examples for sequence in example.sequences]
    lengths = [len(sequence) for sequence in sequences]
    ends = np.cumsum(lengths).tolist()
    tokens = torch.from_numpy(np.concatenate([sequence.ids for sequence in sequences])).long()
    weights = torch.from_numpy(np.concatenate([sequence.weights for sequence in sequences]))
    owners = torch.repeat_interleave(torch.tensor(lengths))
    # The only shift. A sequence's first weight is 0, so no target reaches back into its neighbour.
    trained = weights.nonzero()[:, 0]
    targets = (trained - 1, tokens[trained], weights[trained], owners[trained])
    return Pack(
        tokens=tokens.to(device),
        positions=torch.cat([torch.arange(length) for length in lengths]).to(device),
        spans=tuple(zip([0, *ends[:-1]], ends, strict=True)),
        targets=Targets(*(tensor.to(device) for tensor in targets)),
    )


def idle_pack(device: torch.device) -> Pack:
    """Work of zero weight, for a rank that must keep in step with busier ones."""
    pack = make_pack([Example((TokenSequence.of([0, 0], [0.0, 1.0]),))], device)
    pack.targets.weight.zero_()
    return pack


def first_fit_decreasing(examples: list[Example], budget: int) -> list[list[Example]]:
    """Groups examples into few micro-batches of `budget` tokens. A longer example goes alone."""
    batches: list[list[Example]] = []
    room: list[int] = []
    for example in sorted(examples, key=len, reverse=True):
        index = next((i for i, free in enumerate(room) if free >= len(example)), len(room))
        if index == len(room):
            batches.append([])
            room.append(budget)
        batches[index].append(example)
        room[index] -= len(example)
    return batches


def share_of(examples: list[Example], rank: int, ranks: int) -> list[Example]:
    """A rank's examples: the longest goes to whichever rank has the fewest tokens, and so on."""
    loads = [0] * ranks
    share = []
    for example in sorted(examples, key=len, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += len(example)
        if lightest == rank:
            share.append(example)
    return share
