"""Which examples a step gets, at what learning rate, and how they are split."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from workers.data.example import Example, ImageFile, TokenSequence
from workers.data.packing.micro_batches import computed_tokens, micro_batches, split_across_ranks
from workers.data.packing.pack import make_pack
from workers.data.shards import SHARD_ROWS, SplitReader, write_split
from workers.data.shards.order import step_positions
from workers.storage import Folder


def sized(*lengths):
    return [Example((TokenSequence.of([7] * length, [1.0] * length),)) for length in lengths]


def epoch(number, rows, batch_size, seed):
    steps = -(-rows // batch_size)
    return [
        p for s in range(1, steps + 1) for p in step_positions(number * steps + s, rows, batch_size, seed)
    ]


@pytest.mark.parametrize("rows", [1, 7, SHARD_ROWS, 2 * SHARD_ROWS + 5])
def test_an_epoch_has_every_row_once_in_an_order_that_the_batch_size_does_not_change(rows):
    assert sorted(epoch(1, rows, 100, seed=3)) == list(range(rows))
    assert epoch(1, rows, 100, seed=3) == epoch(1, rows, 33, seed=3)


def test_the_order_follows_the_seed_and_the_epoch():
    assert len({tuple(epoch(number, 50, 8, seed)) for number in (0, 1) for seed in (0, 1)}) == 4
    assert epoch(1, 50, 8, seed=None) == list(range(50))


def test_micro_batches_are_filled_first_fit_decreasing():
    batches = micro_batches(sized(2, 5, 4, 7, 12, 3, 6), 10, 10, share_prefixes=False)
    assert [[len(example) for example in batch] for batch in batches] == [[12], [7, 3], [6, 4], [5, 2]]


def test_ranks_split_a_step_by_tokens():
    examples = sized(9, 2, 3, 4)
    assert [[len(example) for example in part] for part in split_across_ranks(examples, 2, False)] == [
        [9],
        [4, 3, 2],
    ]
    assert split_across_ranks(sized(5), 2, False)[1] == []


def with_prefix(prefix, count, own=11):
    """Examples that have `own` - 1 tokens to compute after their shared prefix."""
    return [
        Example((TokenSequence.of(prefix + [n] * own, [1.0] * (len(prefix) + own)),)) for n in range(count)
    ]


def sizes(batches):
    return sorted(computed_tokens(batch, True) for batch in batches)


def test_a_micro_batch_grows_only_to_share_a_long_prefix():
    assert sizes(micro_batches(with_prefix([99] * 2, 12), 42, 1000, True)) == [42] * 3
    assert sizes(micro_batches(with_prefix([99] * 100, 12), 42, 1000, True)) == [220]
    assert sizes(micro_batches(with_prefix([99] * 100, 12), 42, 160, True)) == [160, 160]
    assert sizes(micro_batches(with_prefix([99] * 100, 2), 42, 42, True)) == [110, 110]


def test_pairs_get_the_room_of_two_sequences_where_the_budget_allows():
    def side(prompt, answer):
        return TokenSequence.of([1, *[prompt] * 3, *[answer] * 4], [0.0] * 4 + [1.0] * 4)

    pairs = [Example((side(prompt, 8), side(prompt, 9))) for prompt in (2, 3)]  # of 10 tokens, and 19 as one
    assert list(map(len, micro_batches(pairs, 10, 100, True))) == [2]
    assert list(map(len, micro_batches(pairs, 10, 10, True))) == [1, 1]


def test_cuts_fall_between_different_prefixes():
    examples = with_prefix([98] * 100, 3) + with_prefix([99] * 100, 3)
    assert (
        sizes(micro_batches(examples, 250, 250, True))
        == sizes(split_across_ranks(examples, 2, True))
        == [130, 130]
    )


def test_ranks_split_a_step_by_the_tokens_that_they_compute():
    examples = with_prefix([99] * 100, 10) + with_prefix([98], 1, own=200)
    assert sizes(split_across_ranks(examples, 2, True)) == [200, 200]


@pytest.mark.parametrize("count", [0, 1, 2, 30])
def test_every_example_is_on_one_rank_and_in_one_batch_within_the_budget(count):
    random = np.random.default_rng(count)
    rows = [random.integers(2, size=random.integers(2, 30)).tolist() for _ in range(count)]
    examples = [Example((TokenSequence.of(row, [1.0] * len(row)),)) for row in rows]
    batches = [
        batch for part in split_across_ranks(examples, 3, True) for batch in micro_batches(part, 20, 40, True)
    ]
    assert sorted(id(example) for batch in batches for example in batch) == sorted(map(id, examples))
    for batch in batches:
        assert len(make_pack(batch, torch.device("cpu"), True).tokens) == computed_tokens(batch, True) <= 40


def test_a_shard_spends_next_to_nothing_on_a_shared_prefix(tmp_path):
    def stored(name, prefix):
        write_split(Folder(str(tmp_path / name)), with_prefix(prefix, SHARD_ROWS))
        return (tmp_path / name / "000000.parquet").stat().st_size

    prefix = np.random.default_rng(0).integers(50_000, size=2000).tolist()
    assert stored("long", prefix) - stored("none", []) < 0.02 * SHARD_ROWS * len(prefix) * 2


def test_a_pack_shifts_targets_within_each_sequence():
    sequences = (TokenSequence.of([10, 11, 12], [0, 0, 0.5]), TokenSequence.of([20, 21], [1, 1]))
    pack = make_pack([Example(sequences)], torch.device("cpu"))
    assert (pack.positions.tolist(), pack.tree.branches) == ([0, 1, 2, 0, 1], ((0, 3), (3, 5)))
    targets = {
        name: tensor.tolist() for name, tensor in vars(pack.targets).items() if torch.is_tensor(tensor)
    }
    assert targets == {"position": [1, 3], "token": [12, 21], "weight": [0.5, 1], "sequence": [0, 1]}


def test_an_example_comes_back_whole_from_its_shard(tmp_path):
    a, b = ImageFile("a", b"one"), ImageFile("b", b"two")
    sequences = (TokenSequence.of([1, 2, 3], [0, 0, 1], 2, (a,)), TokenSequence.of([4, 5], [0, 1], 1, (a, b)))
    last = Example(sequences, "why?", "so", {"id": [1, "x"]})
    reader = SplitReader(write_split(Folder(str(tmp_path / "train")), [*sized(*[2] * SHARD_ROWS), last]))
    (found,) = reader.take([SHARD_ROWS])
    assert replace(found, sequences=()) == replace(last, sequences=())
    assert [(s.ids.tolist(), s.weights.tolist(), s.reply_start) for s in found.sequences] == [
        ([1, 2, 3], [0, 0, 1], 2),
        ([4, 5], [0, 1], 1),
    ]
    assert [[image.read() for image in side.images] for side in found.sequences] == [
        [b"one"],
        [b"one", b"two"],
    ]
