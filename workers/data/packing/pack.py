"""One micro-batch, as the model is given it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.data.example import Example
from workers.data.packing.prefix_tree import Indices, Tree, build_tree, input_ids


@dataclass(frozen=True)
class Targets:
    """The tokens to predict, sequence by sequence. In a prefix tree, one position may have several."""

    position: Tensor  # in the pack, of the token that makes the prediction
    token: Tensor
    weight: Tensor
    sequence: Tensor  # counted over the pack's examples, in order
    temperature: Tensor | None = None
    with_mean: bool = False  # whether a second column has the mean logprob over the vocabulary

    def __len__(self) -> int:
        return len(self.token)

    def __getitem__(self, rows: slice | Tensor) -> "Targets":
        cut: list[Any] = [value[rows] if torch.is_tensor(value) else value for value in vars(self).values()]
        return Targets(*cut)


@dataclass(frozen=True)
class Pack:
    """Sequences without padding."""

    tokens: Tensor
    positions: Tensor
    tree: Tree  # who attends to whom
    targets: Targets
    target_counts: tuple[int, ...]  # of each sequence
    example_count: int
    inputs: list[dict[str, Tensor]] | None = None  # for each sequence, if the model takes more than tokens

    def calls(self, padded: bool) -> list["Call"]:
        """Lays out a pack that shares no prefixes as forward calls, of one sequence each unless `padded`."""
        sequences = range(len(self.target_counts))
        count = len(sequences) // self.example_count if padded else len(sequences)
        return [self._call(sequences[first::count]) for first in range(count)]

    def _call(self, sequences: range) -> "Call":
        """Works out every index on the host, since selecting by a mask would wait for the GPU."""
        device, counts = self.tokens.device, np.array(self.target_counts)
        starts, ends = np.array(self.tree.branches)[sequences].T
        columns = np.arange((ends - starts).max())
        # A row is padded with its last token, and its positions run on, so that it reads as one sequence.
        grid = on_device(np.minimum(starts[:, None] + columns, ends[:, None] - 1), device)
        positions = self.positions[grid[:, :1]] + on_device(columns, device)
        inputs = {"input_ids": self.tokens[grid], "position_ids": positions}

        last = counts.cumsum()
        indices = np.concatenate([np.arange(last[i] - counts[i], last[i]) for i in sequences])
        shifts = np.repeat(np.arange(len(sequences)) * len(columns) - starts, counts[sequences])
        targets = self.targets[on_device(indices, device)]
        targets = replace(targets, position=targets.position + on_device(shifts, device))
        return Call(self.inputs[sequences[0]] if self.inputs else inputs, targets, indices, ends - starts)


@dataclass(frozen=True)
class Call:
    """Some of a pack's sequences, as the right-padded rows of one forward call."""

    inputs: dict[str, Tensor]
    targets: Targets  # whose positions count through the rows, padding included
    indices: Indices  # of these targets among the pack's
    lengths: Indices  # of the rows, without padding


def make_pack(
    examples: list[Example], device: torch.device, share_prefixes: bool = False, with_mean: bool = False
) -> Pack:
    """Packs the examples. A prefix tree holds shared prefixes once, and no token after a last target."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    rows = [input_ids(sequence) if share_prefixes else sequence.ids for sequence in sequences]
    tree, paths = build_tree(rows, share_prefixes)
    parts = []
    for number, (sequence, path) in enumerate(zip(sequences, paths, strict=True)):
        # The only shift. A sequence's first weight is 0, so no target reaches back into its neighbour.
        (at,) = sequence.weights.nonzero()
        owner = np.full(len(at), number)
        parts.append((path[at - 1], sequence.ids[at].astype(np.int64), sequence.weights[at], owner))
    columns = map(np.concatenate, zip(*parts, strict=True))
    position, token, weight, owners = (on_device(column, device) for column in columns)
    temperatures = np.array([sequence.temperature for sequence in sequences], np.float32)
    temperature = on_device(temperatures, device)[owners] if (temperatures != 1).any() else None
    targets = Targets(position, token, weight, owners, temperature, with_mean)
    tokens, positions = on_device(tree.tokens.astype(np.int64), device), on_device(tree.depth, device)
    return Pack(tokens, positions, tree, targets, tuple(len(part[0]) for part in parts), len(examples))


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device, without waiting for the work that is queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)
