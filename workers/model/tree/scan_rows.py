"""Lays a prefix tree out as right-padded rows, for a scan that carries a state from token to token.

A row that ends at a fork hands its last state to the rows that start there, so a long shared prefix is
scanned once. A short one is cheaper to repeat in each row below it, which needs no further call.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workers.data.packing.partition import cheapest_cuts
from workers.data.packing.prefix_tree import Indices, Tree

CHUNK = 64  # tokens that a scan takes at once, and pads a row to
_SMALLEST_CHUNK = 16
_GROWTH = 2  # rows may hold this many times the tree's tokens, since memory is estimated from those
_REPEATS = (0, 16, 64, 128, 256, 512, 2**62)  # the limits tried on a prefix that branches repeat


@dataclass(frozen=True)
class ScanCosts:
    """In tokens scanned."""

    call: int
    row: int  # for its state
    few_batch_sizes: bool = False  # powers of two, since Triton kernels are compiled and tuned for each

    def batch_size(self, rows: int) -> int:
        return 1 << (rows - 1).bit_length() if self.few_batch_sizes else rows


@dataclass(frozen=True)
class ScanCall:
    tokens: Indices  # (rows, width), in the pack; padding repeats its row's last token
    live: NDArray[np.bool_]  # (rows, width), false on padding
    # Each row's initial state, by its place among those handed on so far. The first of those is zero.
    sources: Indices
    hands_on: bool


@dataclass(frozen=True)
class _Run:
    """Tokens between two forks."""

    start: int
    end: int
    parent: int | None  # among the runs
    is_leaf: bool


@dataclass(frozen=True, eq=False)
class _Row:
    runs: tuple[_Run, ...]
    source: "_Row | None"
    level: int  # rows before it on its path

    def __len__(self) -> int:
        return sum(run.end - run.start for run in self.runs)


_Plan = list[tuple[list[_Row], bool]]  # each call's rows, and whether it hands their states on


def scan_calls(tree: Tree, costs: ScanCosts) -> list[ScanCall]:
    """Returns cheap calls that cover the tree. Each comes after those whose states it starts from."""
    plan = _cheapest_plan(_runs(tree), costs, room=_GROWTH * len(tree.tokens) + costs.call)
    places: dict[_Row | None, int] = {None: 0}
    calls, handed = [], 1
    for rows, hands_on in plan:
        fillers = costs.batch_size(len(rows)) - len(rows)
        tokens = np.zeros((len(rows) + fillers, _width(len(rows[-1]))), np.int64)
        live, sources = np.zeros(tokens.shape, np.bool_), np.zeros(len(tokens), np.int64)
        for index, row in enumerate(rows):
            path = np.concatenate([np.arange(run.start, run.end) for run in row.runs])
            tokens[index] = np.pad(path, (0, tokens.shape[1] - len(path)), "edge")
            live[index, : len(path)], sources[index] = True, places[row.source]
        if hands_on:
            places |= {row: handed + index for index, row in enumerate(rows)}
            handed += len(tokens)
        calls.append(ScanCall(tokens, live, sources, hands_on))
    return calls


def _runs(tree: Tree) -> list[_Run]:
    """In the tree's order, so that a parent comes before its children."""
    ends = tree.subtree_end
    bounds = np.union1d(np.flatnonzero(ends[1:] != ends[:-1]) + 1, [0, len(ends)])
    runs, ending_at = list[_Run](), dict[int, int]()  # the latest run that ends at each depth
    for start, end in pairwise(bounds.tolist()):
        parent = ending_at.get(int(tree.depth[start]) - 1)
        ending_at[int(tree.depth[end - 1])] = len(runs)
        runs.append(_Run(start, end, parent, bool(ends[start] == end)))
    return runs


def _cheapest_plan(runs: list[_Run], costs: ScanCosts, room: int) -> _Plan:
    """Takes more calls than is fastest, if repeats and padding would not fit in `room` tokens."""

    def total(plan: _Plan, costs: ScanCosts) -> int:
        return sum(_cost(len(rows), len(rows[-1]), costs) for rows, _ in plan)

    plans = [_plan(runs, repeats, costs) for repeats in (_REPEATS if costs.call else _REPEATS[:1])]
    fitting = [plan for plan in plans if total(plan, replace(costs, call=0, row=0)) <= room]
    if not fitting and costs.call > CHUNK:
        return _cheapest_plan(runs, replace(costs, call=costs.call // 4), room)
    return min(fitting or plans, key=lambda plan: total(plan, costs))


def _plan(runs: list[_Run], repeats: int, costs: ScanCosts) -> _Plan:
    """Hands a state on at each fork whose branches would otherwise each repeat more than `repeats` tokens."""
    levels, leaves = defaultdict[int, list[_Row]](list), list[_Row]()
    begun: list[_Row] = []  # for each run, the row that its children continue
    for run in runs:
        above = _Row((), None, 0) if run.parent is None else begun[run.parent]
        row = _Row((*above.runs, run), above.source, above.level)
        if run.is_leaf:
            leaves.append(row)
        elif len(row) > repeats:
            levels[row.level].append(row)
            row = _Row((), row, row.level + 1)
        begun.append(row)
    inner = [(rows, True) for level in sorted(levels) for rows in _by_width(levels[level], costs)]
    return inner + [(rows, False) for rows in _by_width(leaves, costs)]


def _by_width(rows: list[_Row], costs: ScanCosts) -> list[list[_Row]]:
    """Groups rows of like length, each group with its longest last."""
    rows = sorted(rows, key=len)
    widths, firsts = np.unique([_width(len(row)) for row in rows], return_index=True)
    bounds = [*firsts.tolist(), len(rows)]

    def cost(end: int) -> ArrayLike:
        return [_cost(bounds[end] - first, int(widths[end - 1]), costs) for first in bounds[:end]]

    return [rows[bounds[start] : bounds[end]] for start, end in cheapest_cuts(len(widths), cost)]


def _width(length: int) -> int:
    """Whole chunks, or for a short row one smaller chunk."""
    if length > CHUNK:
        return -(-length // CHUNK) * CHUNK
    return max(_SMALLEST_CHUNK, 1 << (length - 1).bit_length())


def _cost(rows: int, longest: int, costs: ScanCosts) -> int:
    return costs.call + costs.batch_size(rows) * (costs.row + _width(longest))
