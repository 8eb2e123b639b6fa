"""The rows that a scan is given cover a prefix tree, each after the state of all that comes before it."""

import numpy as np
import pytest

from tests.support.trees import bush
from workers.data.packing.prefix_tree import build_tree
from workers.model.tree.mixers import SCAN_COSTS
from workers.model.tree.scan_rows import ScanCosts, scan_calls

COSTS = SCAN_COSTS | {"free calls": ScanCosts(0, 0), "few sizes": ScanCosts(1, 0, few_batch_sizes=True)}
TREES = {
    "one token": [[1]],
    "bush": bush(9),
    "forest": [[first] * (1 + first * 37 % 300) for first in range(20)],
    "turns": [[0] * 90 * turn + [turn] * 30 for turn in range(1, 25)],
    "pairs": [[0] * 300 + [pair] * 70 + [end] * 20 * end for pair in range(1, 8) for end in (1, 2)],
    "binary": [[int(bit) for bit in f"{number:06b}"] for number in range(64)],
}


def tree_of(rows):
    return build_tree([np.array(row, np.int32) for row in rows], share_prefixes=True)[0]


@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.parametrize("shape", TREES)
def test_each_row_follows_exactly_its_ancestors(shape, costs):
    tree, states, seen = tree_of(TREES[shape]), [[]], set()
    for call in scan_calls(tree, COSTS[costs]):
        rows = zip(call.sources, call.tokens, call.live, strict=True)
        paths = [states[source] + tokens[live].tolist() for source, tokens, live in rows]
        assert all(path[:-1] == tree.ancestors(path[-1]).tolist() for path in paths if path)
        assert (call.live[:, :-1] >= call.live[:, 1:]).all()  # padding is on the right
        seen.update(call.tokens[call.live].tolist())
        states += paths if call.hands_on else []
    assert seen == set(range(len(tree.tokens)))


@pytest.mark.parametrize("device", SCAN_COSTS)
def test_a_long_prefix_is_scanned_once_and_a_short_one_needs_no_call(device):
    long, short = (tree_of([[0] * shared + [n] * 25 for n in range(1, 17)]) for shared in (600, 2))
    prefix, branches = scan_calls(long, SCAN_COSTS[device])
    assert (prefix.tokens.shape, branches.tokens.shape) == ((1, 640), (16, 32))
    assert [call.tokens.shape for call in scan_calls(short, SCAN_COSTS[device])] == [(16, 32)]


@pytest.mark.parametrize("shape", TREES)
def test_a_gpu_gets_few_calls_and_batch_sizes_for_little_more_memory(shape):
    tree, costs = tree_of(TREES[shape]), SCAN_COSTS["cuda"]
    calls = scan_calls(tree, costs)
    assert len(calls) <= max(1, len(tree.branches) / 2)
    assert all(len(call.tokens).bit_count() == 1 for call in calls)
    assert sum(call.tokens.size for call in calls) <= 2 * len(tree.tokens) + costs.call
