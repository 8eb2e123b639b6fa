"""Sequences as a prefix tree, in which tokens that several share from their start stand once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.data.example import TokenSequence

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order. Token `q` attends to token `k` if `k <= q < reach[k]`."""

    tokens: Ids
    depth: Indices  # a token's position in its sequences
    subtree_end: Indices
    branches: tuple[tuple[int, int], ...]  # start and end of what each sequence adds to those before it

    def ancestors(self, token: int) -> Indices:
        return np.flatnonzero(self.subtree_end[:token] > token)


def build_tree(rows: list[Ids], share_prefixes: bool) -> tuple[Tree, list[Indices]]:
    """The tree, and where each row's tokens are in it. Without `share`, rows lie back to back, in order."""
    order = (
        sorted(range(len(rows)), key=lambda row: rows[row].tobytes()) if share_prefixes else range(len(rows))
    )
    paths = [np.empty(0, np.int64)] * len(rows)
    branches, size, before = [], 0, None
    for row in order:
        common = shared_prefix_length(rows[before], rows[row]) if share_prefixes and before is not None else 0
        start, size = size, size + len(rows[row]) - common
        paths[row] = np.concatenate([paths[before or 0][:common], np.arange(start, size)])
        branches += [(start, size)] * (size > start)
        before = row
    tokens, depth, subtree_end = np.empty(size, np.int32), np.empty(size, np.int64), np.empty(size, np.int64)
    for row in order:  # a later row reaches at least as far
        path = paths[row]
        tokens[path], depth[path], subtree_end[path] = rows[row], np.arange(len(path)), path[-1:] + 1
    return Tree(tokens, depth, subtree_end, tuple(branches)), paths


def shared_prefix_length(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def input_ids(sequence: TokenSequence) -> Ids:
    """The tokens that some target depends on: all before the last one. A bare prompt is all context."""
    return sequence.ids[: sequence.weights.nonzero()[0].max(initial=0) or None]
