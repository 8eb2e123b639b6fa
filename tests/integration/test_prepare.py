"""The pipeline on real Ray Data. tests/orchestrator/dataprep/test_pipeline.py has its logic."""

from functools import partial
from pathlib import Path

import pytest
import ray.data

import orchestrator as orc
from orchestrator.dataprep.in_memory import save_rows
from tests.support.preparing import numbered, prepare_rows
from workers.data.shards import SHARD_ROWS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def shard_bytes(prepared):
    folders = [Path(split.folder.path) for split in (prepared.train, prepared.eval)]
    return [file.read_bytes() for folder in folders for file in sorted(folder.iterdir())]


def test_ray_writes_the_shards_that_one_process_does(tiny, tmp_path, monkeypatch):
    files = [[{"text": f"{number} cat"} for number in range(start, start + 1200)] for start in (0, 1200)]
    prepare = partial(prepare_rows, tiny(), tmp_path, files, task="pretrain", max_length=8)
    in_process = prepare("here")
    monkeypatch.setattr("orchestrator.dataprep.pipeline._BLOCK_BYTES", (10_000, 10_000))
    monkeypatch.setattr("orchestrator.dataprep.shard_writer.SPILL_BYTES", 1)  # a task for each shard
    on_ray = prepare("ray", on_ray=True)
    assert on_ray.summary == in_process.summary and on_ray.train.rows > SHARD_ROWS
    assert shard_bytes(on_ray) == shard_bytes(in_process)


def test_the_first_bad_row_is_reported_whichever_task_ends_first(tiny, tmp_path):
    files = [numbered(range(900)), numbered(range(3))]
    files[0][800]["completion"] = files[1][1]["completion"] = ""
    with pytest.raises(orc.InputError, match=r'^\S*0.jsonl line 801: column "completion" is empty'):
        prepare_rows(tiny(), tmp_path, files, on_ray=True)
    assert not list(tmp_path.glob("runs/.shards/*/scratch/*"))


def test_saving_a_ray_dataset_leaves_its_options_as_they_were(tmp_path):
    rows = numbered(range(40))
    dataset = ray.data.from_items(rows, override_num_blocks=4).map_batches(lambda batch: batch)
    assert save_rows(dataset, str(tmp_path)) == save_rows(rows, str(tmp_path))
    assert not dataset.context.execution_options.preserve_order
