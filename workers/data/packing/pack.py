"""One micro-batch, as the model is given it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.data.example import Example
from workers.data.packing.prefix_tree import Tree, build_tree, input_ids


@dataclass(frozen=True)
class Targets:
    """What to score, an entry per trained token, sequence by sequence. One position may have several."""

    position: Tensor  # in the pack, of the token that makes the prediction
    token: Tensor
    weight: Tensor
    sequence: Tensor  # counted over the pack's examples, in order
    temperature: Tensor | None = None
    with_mean: bool = False  # whether a second column has the mean log-probability over the vocabulary

    def __len__(self) -> int:
        return len(self.token)

    def __getitem__(self, rows: slice | Tensor) -> "Targets":
        cut: dict[str, Any] = {name: one[rows] for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **cut)


@dataclass(frozen=True)
class Pack:
    """Sequences without padding."""

    tokens: Tensor
    positions: Tensor
    tree: Tree  # who attends to whom
    targets: Targets
    seen: tuple[dict[str, Tensor], ...] = ()  # the model's inputs for each sequence's images


def make_pack(
    examples: list[Example], device: torch.device, share_prefixes: bool = False, with_mean: bool = False
) -> Pack:
    """With `share`, it holds a common start once, and no token that nothing is predicted from."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    tree, paths = build_tree(
        [input_ids(one) if share_prefixes else one.ids for one in sequences], share_prefixes
    )
    parts = []
    for number, (one, path) in enumerate(zip(sequences, paths, strict=True)):
        # The only shift. A sequence's first weight is 0, so no target reaches back into its neighbour.
        (trained,) = one.weights.nonzero()
        owner = np.full(len(trained), number)
        parts.append((path[trained - 1], one.ids[trained].astype(np.int64), one.weights[trained], owner))
    position, token, weight, owners = (
        on_device(np.concatenate(part), device) for part in zip(*parts, strict=True)
    )
    temperatures = np.array([one.temperature for one in sequences], np.float32)
    temperature = on_device(temperatures, device)[owners] if (temperatures != 1).any() else None
    targets = Targets(position, token, weight, owners, temperature, with_mean)
    return Pack(on_device(tree.tokens.astype(np.int64), device), on_device(tree.depth, device), tree, targets)


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return torch.from_numpy(array).to(device, non_blocking=True)
