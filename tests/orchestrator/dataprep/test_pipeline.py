"""Every row is accounted for, in an order that scheduling cannot change."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

import orchestrator as orc
from orchestrator.dataprep.cache import DataSummary
from orchestrator.dataprep.subsample import within_limit
from orchestrator.inference.eval_data import held_out_examples
from orchestrator.inference.model_source import SourceRun
from orchestrator.run_folder.fingerprint import content_digests
from orchestrator.run_folder.folder import start_run
from tests.support.preparing import numbered, numbers, prepare_rows
from tests.support.tiny import write_jsonl
from workers.data.shards import SHARD_ROWS, SplitReader
from workers.data.sources import find_sources
from workers.storage import Folder


@pytest.fixture
def prepared(tiny, tmp_path):
    return partial(prepare_rows, tiny(), tmp_path)


@pytest.mark.slow
def test_every_row_is_trained_on_held_out_unused_or_dropped(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.dataprep.pipeline._BLOCK_BYTES", (50_000, 50_000))
    monkeypatch.setattr("orchestrator.dataprep.shard_writer.SPILL_BYTES", 1)  # a task for each shard
    count = 2 * SHARD_ROWS + 600
    rows = numbered(range(count), prompt=lambda number: str(number // 2))
    rows[5]["completion"], rows[700]["prompt"], rows[900]["completion"] = " ", "?" * 100, "?" * 100
    data = prepared(
        [rows], max_length=32, overlong="truncate", bad_rows="skip", eval_fraction=0.1, max_eval_rows=200
    )

    train, held_out, summary = numbers(data.train), numbers(data.eval), data.summary
    assert (summary.rows_read, summary.dropped, summary.truncated) == (count, {"empty": 1, "overlong": 1}, 1)
    assert len(set(train + held_out)) == summary.train_rows + summary.eval_rows
    assert summary.train_rows + 200 + summary.unused["data.max_eval_rows"] + 2 == count
    assert abs(200 + summary.unused["data.max_eval_rows"] - 0.1 * count) <= 2
    assert not {5, 700} & set(train + held_out)
    assert {number // 2 for number in train}.isdisjoint(number // 2 for number in held_out)  # prompts
    assert max(train[:SHARD_ROWS]) > 2 * SHARD_ROWS  # shuffled across shards
    assert "line 6" in data.first_drops["empty"]
    assert data.longest == 32

    (tmp_path / data.train.folder.file("000001.parquet")).unlink()
    assert not data.train.is_whole()


def test_the_order_does_not_depend_on_how_the_work_was_split(prepared, monkeypatch):
    files = [numbered(range(start, start + 10)) for start in range(0, 40, 10)]
    first = prepared(files, "one", max_rows=30, eval_fraction=0.2)
    monkeypatch.setattr("orchestrator.dataprep.pipeline._BLOCK_BYTES", (200, 200))
    monkeypatch.setattr("orchestrator.dataprep.pipeline._ROWS_AT_ONCE", 3)
    second = prepared(files, "two", max_rows=30, eval_fraction=0.2)

    assert first.summary == DataSummary(40, 24, 6, {}, {"data.max_rows": 10}, 0, second.summary.fingerprint)
    assert (numbers(first.train), numbers(first.eval)) == (numbers(second.train), numbers(second.eval))
    assert not set(numbers(first.train)) & set(numbers(first.eval))
    assert numbers(prepared(files, max_rows=30, eval_fraction=0.2, seed=1).train) != numbers(first.train)


def test_without_shuffling_the_first_rows_are_taken_in_file_order(prepared, tmp_path):
    held_out = write_jsonl(tmp_path / "eval.jsonl", numbered([100, 101]))
    data = prepared([numbered(range(5)), numbered(range(5, 10))], shuffle=False, max_rows=7, eval=held_out)
    assert (numbers(data.train), numbers(data.eval)) == (list(range(7)), [100, 101])


def test_entries_get_their_shares_evenly_through_the_order_and_no_row_twice(prepared):
    files = [numbered(range(1000)), numbered(range(1000, 1301))]
    files[1][7]["completion"] = ""
    data = prepared(files, shares=[0.25, None], eval_fraction=0, bad_rows="skip")
    train = numbers(data.train)
    assert (len(set(train)), sum(number < 1000 for number in train)) == (400, 100)
    assert (data.summary.unused, data.summary.dropped) == ({"data.train.share": 900}, {"empty": 1})
    assert 30 < sum(number < 1000 for number in train[:200]) < 70


def test_the_first_bad_row_is_the_one_reported(prepared):
    files = [numbered(range(900)), numbered(range(3))]
    files[0][800]["completion"] = files[0][850]["completion"] = files[1][1]["completion"] = ""
    with pytest.raises(orc.InputError, match=r'^\S*0.jsonl line 801: column "completion" is empty'):
        prepared(files)


def test_a_file_that_breaks_half_way_is_reported(prepared, tmp_path):
    (tmp_path / "eval.csv").write_text('prompt,completion\na,b\nc,"d\n')
    with pytest.raises(orc.InputError, match=r"eval.csv line 3: broken quoting"):
        prepared([numbered(range(3))], eval=str(tmp_path / "eval.csv"), bad_rows="skip")


def test_scratch_files_that_vanish_are_an_error_and_not_fewer_rows(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.dataprep.pipeline._BLOCK_BYTES", (200, 200))

    def after_a_loss(*arguments):
        next(tmp_path.glob("runs/.shards/*/scratch/records/0-0")).unlink()
        return within_limit(*arguments)

    monkeypatch.setattr("orchestrator.dataprep.pipeline.within_limit", after_a_loss)
    with pytest.raises(orc.RunError, match="were removed while the data was prepared"):
        prepared([numbered(range(5)), numbered(range(5, 10))])


def test_it_is_an_error_if_every_row_is_dropped(prepared):
    with pytest.raises(orc.InputError, match=r"every row was dropped.*line 1: 109 tokens"):
        prepared([numbered(range(3), prompt=lambda number: "?" * 100)], max_length=32)


@pytest.mark.slow
def test_blocks_hold_the_documents_in_order_across_both_kinds_of_shard(prepared, tiny):
    rows = [{"text": f"{number} " + "cat " * (3000 if number == 7 else number % 3)} for number in range(2500)]
    blocks = prepared([rows], task="pretrain", max_length=8)
    assert blocks.train.rows > 2 * SHARD_ROWS and not blocks.summary.dropped
    tokenizer, found = AutoTokenizer.from_pretrained(tiny()), []
    for split, count in ((blocks.train, blocks.summary.train_rows), (blocks.eval, blocks.summary.eval_rows)):
        sequences = [block.sequences[0] for block in SplitReader(split).take(range(split.rows))]
        assert {len(block) for block in sequences[:-1]} == {8}
        assert all(block.ids[-1] == following.ids[0] for block, following in pairwise(sequences))
        stream = [sequences[0].ids[0], *(token for block in sequences for token in block.ids[1:])]
        found += (documents := tokenizer.decode(stream).split("</s>")[:-1])
        assert len(documents) == count
    assert sorted(found) == sorted(f"<s>{row['text']}" for row in rows) != found


@pytest.mark.parametrize(
    ("task", "max_rows"), [("sft", None), ("sft", 2), ("pretrain", None), ("pretrain", 2)]
)
def test_eval_finds_the_held_out_examples_again_once_the_shards_are_gone(tiny, tmp_path, task, max_rows):
    rows = [{"text": f"{number} cat dog"} for number in range(40)]
    data = {"max_rows": 30, "eval_fraction": 0.3, "max_eval_rows": 6, "max_length": 16}
    shards = prepare_rows(tiny(), tmp_path, [rows], task=task, **data)
    tree = {"task": task, "output": tmp_path / "other", "model": {"name": tiny()}}
    spec = orc.load_spec(tree | {"data": data | {"train": tmp_path / "0.jsonl"}})
    start_run(
        folder := Folder(spec.output) / "job", spec, None, content_digests(spec, find_sources(spec.data))
    )
    run = SimpleNamespace(name="job", path=folder.path, data=shards.summary)

    found = held_out_examples(SourceRun(run, None, spec), spec, max_rows)
    stored = SplitReader(shards.eval).take(range(max_rows or shards.eval.rows))
    assert [row.sequences[0].ids.tolist() for row in found] == [
        row.sequences[0].ids.tolist() for row in stored
    ]
