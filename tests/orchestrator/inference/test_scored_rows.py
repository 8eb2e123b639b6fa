"""`eval --output`, and the report's worst rows."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import accuracy_score, f1_score

import orchestrator as orc
from tests.orchestrator.inference.test_evaluation import cli
from tests.support import plain, tasks, tiny_vision
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.local import EVAL_ROWS

MARKUP = '<script>alert("x")</script>'


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_scores_follow_from(rows, found):
    table = pandas.DataFrame(rows)
    for name in found.scores.keys() - {"perplexity", "macro_f1"}:
        for model, prefix in (("tuned", ""), ("base", "base_"), ("start", "start_")):
            if score := getattr(found.scores[name], model):
                column = table[prefix + ("loss" if name == "eval_loss" else name)]
                weights = table.get("tokens") if name == "eval_loss" else None
                assert np.average(column, weights=weights) == pytest.approx(score.value, rel=1e-6, abs=1e-9)


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr("orchestrator.inference.scoring.in_process_runner", None)


def test_each_row_has_its_place_both_answers_and_its_loss_though_the_run_has_no_metrics(trained, tmp_path):
    file = tiny_data.write_jsonl(tmp_path / "more.jsonl", EVAL_ROWS)
    found = orc.evaluate(trained, data=file, rows=5, output=tmp_path / "rows.jsonl")
    rows, model = read(tmp_path / "rows.jsonl"), orc.open_model(trained)
    lines = [int(row["place"].removeprefix("more.jsonl line ")) for row in rows]
    assert len(lines) == 5 and lines == sorted(lines) and "Wrote 5 rows" in repr(found)
    for row, line in zip(rows, lines, strict=True):
        assert (row["prompt"], row["reference"]) == tuple(EVAL_ROWS[line - 1].values())
        assert row["answer"] == model.generate(row["prompt"])
        assert row["base_answer"] == model.generate(row["prompt"], base=True) != row["answer"]
    alone = EVAL_ROWS[lines[0] - 1] | {"system": "sun"}
    assert rows[0]["loss"] == pytest.approx(plain.saved_loss(trained.best.path, [alone]), rel=1e-5)
    assert_scores_follow_from(rows, found)


@pytest.mark.parametrize(("name", "words"), [("old.csv", "exists already"), ("rows.doc", "names no format")])
def test_the_path_is_checked_before_a_model_loads(trained, tmp_path, no_model, name, words):
    (tmp_path / "old.csv").write_text("mine")
    assert words in cli("eval", trained.path, "--output", tmp_path / name, status=2)
    assert words in cli("compare", trained.path, trained.path, "--output", tmp_path / name, status=2)
    assert (tmp_path / "old.csv").read_text() == "mine"


@pytest.mark.acceptance
def test_the_limit_on_answers_can_be_set_and_rows_in_memory_have_no_file_name(trained, tmp_path):
    short = {"eval.generation.max_new_tokens": 1}
    orc.evaluate(trained, data=EVAL_ROWS, overrides=short, output=tmp_path / "rows.jsonl")
    first, model = read(tmp_path / "rows.jsonl")[0], orc.open_model(trained)
    assert first["place"] == "data line 1"
    assert (
        first["answer"]
        == model.generate(first["prompt"], max_new_tokens=1)
        != model.generate(first["prompt"])
    )


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("task", "columns", "absent"),
    [
        ("dpo", {"reference", "rejected", "answer", "loss", "reward_accuracy"}, {"tokens", "text"}),
        ("grpo", {"prompt", "answer", "base_answer", "reward", "letters"}, {"loss", "tokens"}),
        ("continued", {"text", "loss", "base_loss", "tokens"}, {"prompt", "answer", "place"}),
    ],
)
def test_each_task_has_its_own_columns_and_worst_rows(tiny, tmp_path, task, columns, absent):
    mapping = {
        "dpo": {"prompt": "prompt", "chosen": "completion", "rejected": "rejected"},
        "continued": {"text": "completion"},
    }
    settings = tasks.SETTINGS[task] | {"data.columns": mapping.get(task), "train.max_steps": 2}
    run = finished_run(tiny(), tmp_path, settings, tasks.TRAIN_ROWS, tasks.EVAL_ROWS, reads_files=True)
    found = orc.evaluate(run, output=tmp_path / "rows.jsonl")
    rows = read(tmp_path / "rows.jsonl")
    assert columns <= rows[0].keys() and not absent & rows[0].keys()
    assert_scores_follow_from(rows, found)
    worst = run.report().read_text().partition("Worst rows")[2]
    assert ("<dt>Text</dt>" if task == "continued" else "<dt>Reference</dt>") in worst


@pytest.mark.acceptance
def test_rows_with_images_are_answered_and_name_their_images(seeing, tmp_path):
    run = finished_run(seeing(), tmp_path, {"vision": {}}, tiny_vision.TRAIN_ROWS, tiny_vision.EVAL_ROWS)
    found = orc.evaluate(run, output=tmp_path / "rows.jsonl")
    rows = read(tmp_path / "rows.jsonl")
    assert any("[image " in row["prompt"] for row in rows) and all("answer" in row for row in rows)
    assert_scores_follow_from(rows, found)
    assert orc.compare_runs(run, run).verdict.result == "tied"


@pytest.mark.acceptance
def test_a_starting_adapter_has_its_own_columns(tiny, trained, tmp_path):
    settings = {"model.adapter": trained.best.path, "eval.metrics": ["exact_match"], "data.system": "sun"}
    found = orc.evaluate(finished_run(tiny(), tmp_path, settings), output=tmp_path / "rows.jsonl")
    rows = read(tmp_path / "rows.jsonl")
    assert [row["start_answer"] for row in rows] == trained.generate([row["prompt"] for row in rows])
    assert_scores_follow_from(rows, found)


@pytest.mark.acceptance
def test_a_classifiers_scores_equal_scikit_learns_from_the_file(tiny, tmp_path):
    rows = [row | {"completion": ("yes", "no", "cat")[at % 3]} for at, row in enumerate(tiny_data.rows(24))]
    run = finished_run(tiny(), tmp_path, {"task": "classify"}, rows[:12], rows[12:], reads_files=True)
    scores = orc.evaluate(run, output=tmp_path / "rows.csv").scores
    table = pandas.read_csv(tmp_path / "rows.csv")
    assert scores["accuracy"].tuned.value == pytest.approx(accuracy_score(table.reference, table.answer))
    assert scores["macro_f1"].base.value == pytest.approx(
        f1_score(table.reference, table.base_answer, average="macro")
    )
    assert table.confidence.between(1 / 3, 1).all()


def test_the_report_lists_the_worst_rows_as_text_and_no_export_has_them(tiny, tmp_path):
    held_out = [*tiny_data.rows(11, start=100), {"prompt": MARKUP, "completion": "<b>#%&@"}]
    run = finished_run(tiny(), tmp_path, {"train.lr": 0.02}, held_out=held_out, reads_files=True)
    stored = pq.read_table(Path(run.best.path).with_name("eval.parquet")).to_pandas()
    ranked = (
        stored.assign(loss=stored.nll / stored.tokens).sort_values("loss", ascending=False).prompt.tolist()
    )
    page = run.report().read_text()
    worst = page.partition("Worst rows")[2].partition("<details>")[0]
    assert ranked[0] == MARKUP and "<script>" not in page and "<b>" not in page
    assert all(text in worst for text in ("&lt;script&gt;", "&lt;b&gt;#%&amp;@", "eval.jsonl line 12"))
    places = [worst.find(f"<dd>{prompt}</dd>") for prompt in ranked[1:]]
    assert places[0] > 0 and places[:9] == sorted(places[:9]) and places[9:] == [-1, -1]
    exported = Path(orc.export(run, tmp_path / "out").path)
    assert not any(b"alert(" in file.read_bytes() for file in exported.iterdir())
    shutil.rmtree(tmp_path / "runs/.shards")
    assert "&lt;b&gt;#%&amp;@" in run.report().read_text()


@pytest.mark.acceptance
def test_a_run_of_the_first_release_has_worst_rows_and_can_be_compared(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "stored/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    file = tmp_path / "runs/finished/run.json"
    written_at = str(Path(json.loads(file.read_text())["spec"]["output"]).parent)
    file.write_text(file.read_text().replace(written_at, str(tmp_path)))
    run = orc.open_run(file.parent)
    assert "<dt>Answer</dt>" in run.report().read_text().partition("Worst rows")[2]
    found = orc.compare_runs(*(trial.path for trial in run.trials))
    scores = found.scores["eval_loss"]
    assert [scores.a.value, scores.b.value] == pytest.approx(
        [trial.eval_loss for trial in run.trials], rel=1e-5
    )
    assert not found.notes and found.settings.keys() & run.best.params.keys()
