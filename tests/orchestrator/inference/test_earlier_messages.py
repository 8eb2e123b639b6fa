"""Rows that end in the same question, and differ only in their system prompts or earlier turns."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from orchestrator.dataprep.cache import ShardCache
from orchestrator.driver.publish import summarize
from orchestrator.reporting import console
from orchestrator.reporting.few_rows import distinct_prompts
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.journal import Journal
from orchestrator.text import console as console_on
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from workers.contract.protocol import GenerateSamples
from workers.runtime.worker import Worker
from workers.storage import Folder

TEXTS = [row["prompt"] for row in tiny_data.rows(20)]
QUESTION = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "yes no"}]
SHAPES = {
    "system": lambda text: [{"role": "system", "content": text}],
    "user": lambda text: [{"role": "user", "content": text}, {"role": "assistant", "content": "sun"}],
}


def trained(model, folder, rows, steps=1):
    settings = {"train.max_steps": steps, "eval.sets": {"more": str(folder / "eval.jsonl")}}
    return finished_run(model, folder, settings, rows[:8], rows[8:], reads_files=True)


@pytest.fixture(scope="module", params=SHAPES)
def case(request, tiny, tmp_path_factory):
    rows = [{"messages": SHAPES[request.param](text) + QUESTION} for text in TEXTS]
    earlier = {
        "\n".join(f"{message['role']}: {message['content']}" for message in row["messages"][:-2])
        for row in rows[8:]
    }
    return trained(tiny(), tmp_path_factory.mktemp("earlier"), rows), rows, earlier


def test_each_row_counts_towards_an_interval_and_shows_what_was_asked(case, tmp_path):
    run, _, earlier = case
    for name in ("eval.parquet", "eval-more.parquet"):
        table = pq.read_table(Path(run.path, "trials", run.best.id, name))
        assert distinct_prompts(table, "eval_loss") == len(earlier) == 12
        assert distinct_prompts(table.drop_columns("earlier_messages"), "eval_loss") == 1
    assert "too few" not in repr(run) and "<dt>Earlier</dt>" in Path(run.report()).read_text()
    loss = orc.evaluate(run, output=tmp_path / "rows.jsonl").scores["eval_loss"].tuned
    assert loss.low < loss.value < loss.high
    written = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert {row["earlier_messages"] for row in written} == earlier


def test_a_comparison_counts_each_row(case, tiny, tmp_path):
    run, rows, earlier = case
    found = orc.compare_runs(run, trained(tiny(), tmp_path, rows, steps=4))
    difference = found.scores["eval_loss"].difference
    assert difference.low < difference.value < difference.high
    assert {row["earlier_messages"] for row in found.changes.rows} == earlier


def test_the_samples_are_different_rows(case, tiny, tmp_path, capsys):
    run, _, earlier = case
    spec, job = read_spec(Folder(run.path)), local.make_job(tiny(), tmp_path, {}, [], [])
    data = ShardCache(spec.output, run.data.fingerprint).find()
    worker = Worker(replace(job, eval=data.eval, longest=data.longest), local.Listener())
    journal, samples = Journal(Folder(run.path)), worker.do(GenerateSamples({}, None)).samples
    journal.samples = {None: samples, run.best.id: samples}
    result = summarize(Folder(run.path), spec, run.data, journal)
    shown = {sample.earlier_messages for sample in result.samples}
    assert len(shown) == 3 and shown < earlier
    console.print_run(console_on(sys.stdout), result)
    assert capsys.readouterr().out.count("\nearlier  ") == 3


def test_a_system_prompt_that_all_rows_have_is_not_repeated(tiny, tmp_path):
    run = trained(tiny(), tmp_path, [row | {"system": "sun"} for row in tiny_data.rows(20)])
    table = pq.read_table(Path(run.path, "trials", run.best.id, "eval.parquet"))
    assert table.column_names == ["prompt", "reference", "nll", "tokens"]
