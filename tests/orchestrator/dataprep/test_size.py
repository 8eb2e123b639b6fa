"""Cost grows as the rows do, all cores share it, and long work shows its progress."""

import os
import time
from contextlib import closing
from functools import partial
from itertools import count, islice

import psutil
import pytest

import orchestrator as orc
from orchestrator.dataprep import cores
from tests.support.preparing import each_in_process, numbered, numbers, prepare_spec
from tests.support.tiny import write_jsonl


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("orchestrator.dataprep.meter._SECONDS", (0, 0))
    monkeypatch.setattr("orchestrator.preflight.estimate._MEASURING_SECONDS", 0)


def test_many_small_files_take_no_more_tasks_than_one(spec_of, tmp_path):
    def tasks_for(spec):
        def each(items, *rest):
            tasks.append(len(items))
            return each_in_process(items, *rest)

        tasks = []
        assert sorted(numbers(prepare_spec(spec, each=each).train)) == list(range(120))
        return tasks

    (tmp_path / "parts").mkdir()
    for first in range(0, 120, 2):
        write_jsonl(tmp_path / f"parts/{first}.jsonl", numbered([first, first + 1]))
    make = partial(spec_of, **{"data.eval_fraction": 0})
    assert tasks_for(make(str(tmp_path / "parts"))) == tasks_for(make(numbered(range(120)))) == [1, 1, 1]


@pytest.mark.usefixtures("no_pauses")
def test_preparing_counts_its_rows_in_a_log(begin, spec_of):
    output = begin(spec_of(numbered(range(9)))).output
    assert all(
        f"Preparing the data: {step}" in output for step in ("read 9 rows", "tokenized 9 of 9", "wrote 2")
    )


@pytest.mark.usefixtures("no_pauses")
def test_a_long_check_shows_its_progress_and_a_short_one_nothing(spec_of, monkeypatch, capsys):
    orc.check(spec := spec_of(numbered(range(30))))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("orchestrator.dataprep.scan._BLOCK_ROWS", 10)
    monkeypatch.setattr("orchestrator.preflight._LARGE_BYTES", 1000)
    orc.check(spec)
    lines = [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["Checking 0 MB of rows in 1 file", "Checked 10 rows", "Checked 20 rows"]
    orc.check(spec, progress=False)
    assert capsys.readouterr().err == ""


def test_work_moves_to_other_processes_once_they_are_up_and_keeps_its_order(monkeypatch):
    monkeypatch.setattr(cores, "cpu_count", lambda: 2)
    monkeypatch.setattr(cores, "_ALONE_SECONDS", 0)
    monkeypatch.setattr(cores, "_PROCESS_BYTES", 1)
    results = []
    with closing(cores.map_on_all_cores(lambda number: (number, os.getpid()), count())) as endless:
        while len({process for _, process in results}) < 2:
            results.append(next(endless))
            time.sleep(0.01)
        results += islice(endless, 20)
    assert [number for number, _ in results] == list(range(len(results))) and results[0][1] == os.getpid()
    assert not any(psutil.pid_exists(process) for _, process in results[-20:])
