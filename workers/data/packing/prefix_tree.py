"""Sequences as a prefix tree, which holds each shared prefix once."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workers.data.example import TokenSequence

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order. Token `q` attends to token `k` if `k <= q < subtree_end[k]`."""

    tokens: Ids
    depth: Indices  # a token's position in its sequences
    subtree_end: Indices
    branches: tuple[tuple[int, int], ...]  # start and end of what each sequence adds to those before it

    def ancestors(self, token: int) -> Indices:
        return np.flatnonzero(self.subtree_end[:token] > token)


def build_tree(rows: list[Ids], share_prefixes: bool) -> tuple[Tree, list[Indices]]:
    """Returns the tree, and each row's path in it. Unless prefixes are shared, rows lie back to back."""
    order = list(range(len(rows)))
    if share_prefixes:
        order.sort(key=lambda row: rows[row].tobytes())
    paths = [np.empty(0, np.int64)] * len(rows)
    branches, size = [], 0
    for previous, row in pairwise([order[0], *order]):
        shared = shared_prefix_length(rows[previous], rows[row]) if share_prefixes and row != previous else 0
        start, size = size, size + len(rows[row]) - shared
        paths[row] = np.concatenate([paths[previous][:shared], np.arange(start, size)])
        if size > start:
            branches.append((start, size))
    tokens, depth, subtree_end = np.empty(size, np.int32), np.empty(size, np.int64), np.empty(size, np.int64)
    for row in order:  # a later row reaches at least as far
        path = paths[row]
        tokens[path], depth[path], subtree_end[path] = rows[row], np.arange(len(path)), path[-1:] + 1
    return Tree(tokens, depth, subtree_end, tuple(branches)), paths


def shared_prefix_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def input_ids(sequence: TokenSequence) -> Ids:
    """Returns the tokens before the last target, which are all that any depends on, or all if it has none."""
    return sequence.ids[: sequence.weights.nonzero()[0].max(initial=0) or None]
