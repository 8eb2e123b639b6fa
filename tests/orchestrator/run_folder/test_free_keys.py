"""A key that cannot change a trial keeps the run, and the same key does not where it can."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.dataprep.cache import DataSummary
from orchestrator.driver.request import make_requests
from orchestrator.driver.resume import finished_result
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.result import RunResult, Scores

NO_EVAL = {"data.eval_fraction": 0}
METRIC = {"eval.metrics": ["exact_match"]}


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """Starts a run with these keys, as if it had dropped these rows, and returns its folder's name."""
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text("prompt,completion\na,b\nc,d\n")
    Path("test.csv").write_text("prompt,completion\ne,f\n")
    tree = {"name": "job", "output": "runs", "model": {"name": tiny()}, "data": {"train": "train.csv"}}

    def start(keys, dropped=None):
        (request,) = make_requests([orc.load_spec(tree, keys)])
        start_run(folder := request.folder, request.spec, None, request.contents)
        if dropped is not None:
            rows = DataSummary(9, 5, 1, dropped, {}, 0)
            folder.write_json(
                "result.json", RunResult(folder.path, "running", rows, Scores(1, {}), []).to_dict()
            )
        return folder.name

    return start


@pytest.mark.parametrize(
    ("change", "free_with", "bound_with"),
    [
        ({"eval.samples": 5}, METRIC, None),
        ({"eval.generation.max_new_tokens": 9}, {}, METRIC),
        ({"train.epochs": 3}, {"train.max_steps": 4}, {}),
        ({"train.select": "last"}, NO_EVAL, {}),
        ({"train.eval_every": 2}, NO_EVAL, {}),
        ({"data.eval_fraction": 0.5}, {"data.eval": "test.csv"}, {}),
        ({"sweep.mode": "min"}, {"sweep": {}}, None),
        ({"data.overlong": "drop"}, {}, {"data.overlong": "truncate"}),
        ({"data.encoding": "cp1250"}, {}, {"data.encoding": "cp1252"}),
    ],
    ids=str,
)
def test_a_key_is_free_where_it_cannot_change_a_trial(start, change, free_with, bound_with):
    assert [start(keys) for keys in (free_with, free_with | change, free_with)] == ["job"] * 3
    if bound_with is not None:
        bound_with = bound_with | {"name": "other"}
        assert [start(bound_with), start(bound_with | change)] == ["other", "other-2"]


@pytest.mark.parametrize(
    ("change", "dropped"),
    [
        ({"data.overlong": "truncate"}, {"overlong": 3}),
        ({"data.max_length": 4096}, {"overlong": 3}),
        ({"data.bad_rows": "error"}, {"empty": 3}),
        ({"data.special_tokens": "allow"}, {"unsupported": 3}),
    ],
    ids=str,
)
def test_a_rule_for_unusable_rows_is_free_if_the_run_had_none(start, change, dropped):
    keys = {"data.bad_rows": "skip"}
    assert [start(keys, {}), start(keys | change), start(keys)] == ["job"] * 3
    assert [start(keys, dropped), start(keys | change)] == ["job", "job-2"]


def test_ignoring_a_column_is_free_unless_its_name_gives_it_a_role(start):
    names = [[], ["context"], ["context", "Rating"], [], ["System"], ["reply"]]
    assert [start({"data.ignore_columns": each}) for each in names] == [*["job"] * 4, "job-2", "job-3"]


def test_a_lower_length_limit_is_another_run(start):
    assert [start({}, {}), start({"data.max_length": 8})] == ["job", "job-2"]


@pytest.mark.slow
def test_a_finished_run_has_work_left_only_for_samples_that_it_lacks(trained, tmp_path):
    folder = Path(shutil.copytree(trained.path, tmp_path / "job"))

    def result(keys):
        return finished_result(make_requests([orc.load_spec(folder / "spec.yaml", keys)])[0], print)

    assert result({"eval.samples": 5}) is result({"eval.generation.max_new_tokens": 9}) is None
    assert result({"eval.samples": 0, "eval.generation.max_new_tokens": 9}).path == str(folder)
    assert json.loads((folder / "generation.json").read_text())["max_new_tokens"] == 9
