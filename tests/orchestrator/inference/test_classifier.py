"""A classifier gives the answers that were scored, wherever it is asked, and scikit-learn's scores."""

import json
from pathlib import Path

import mlflow
import pyarrow.parquet as pq
import pytest
from sklearn import metrics
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.classifier import HELD_OUT, LABELS, classifier_run, labelled
from tests.support.served import saved_for_mlflow


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return classifier_run(tiny(), tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def scored(run):
    return pq.read_table(Path(run.path, "trials", run.best.id, "eval.parquet")).to_pydict()


def test_it_trains_exactly_as_sft_does(tiny, tmp_path):
    rows = labelled(range(8))
    jobs = [
        local.make_job(tiny(), tmp_path / task, {"task": task}, rows, rows[:2])
        for task in ("sft", "classify")
    ]
    histories = list(map(local.train, jobs))
    assert local.identical(*(local.tensors(local.weights_folder(job)) for job in jobs))
    assert histories[1][-1].keys() - histories[0][-1].keys() == {"accuracy", "macro_f1"}


def test_the_scores_are_scikit_learns_and_an_untrained_label_is_wrong(run, scored):
    pair = scored["reference"], scored["answer"]
    assert set(scored["answer"]) == set(LABELS)  # so one that begins with another can win
    assert run.best.metrics["accuracy"] == metrics.accuracy_score(*pair) == 9 / len(HELD_OUT)
    assert run.best.metrics["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert run.base.metrics["accuracy"] < 0.5


def test_eval_shows_classes_confusions_and_coverage(run, scored):
    report, pair = orc.evaluate(run), (scored["reference"], scored["answer"])
    for name, value in run.best.metrics.items():
        tuned = report.scores[name].tuned
        assert tuned.low < tuned.value == pytest.approx(value) and tuned.value < tuned.high <= 1
    expected = metrics.classification_report(*pair, output_dict=True, zero_division=0)
    for found in report.classification.classes:
        own = [found.precision or 0, found.recall or 0, found.f1, found.rows]
        assert own == pytest.approx(list(expected[found.label].values()))
        assert found.is_trained == (found.label in LABELS)
    stored = json.loads(json.dumps(report.to_dict()))["classification"]
    assert stored["confusions"][0] == {"reference": "no", "answer": "yes yes", "rows": 2}
    for part in report.classification.coverage:
        right = [
            hit
            for hit, sure in zip(scored["accuracy"], scored["confidence"], strict=True)
            if sure >= part.confidence
        ]
        assert (part.rows, part.accuracy) == (len(right), sum(right) / len(right) if right else None)
    assert "<b>cat</b> (not in training)" in repr(report)
    assert repr(report).endswith('wrong on 1 row whose label it was not trained on: "<b>cat</b>".')


def test_the_report_shows_labels_as_text(run, tmp_path):
    page = run.report(tmp_path / "report.html").read_text()
    assert "&lt;b&gt;cat&lt;/b&gt; (not in training)" in page and "<b>cat" not in page
    assert "Commonest confusions" in page and "Accuracy against coverage" in page


def test_the_sdk_and_the_command_give_the_scored_label_and_confidence(run, scored):
    model = orc.open_model(run)
    found = model.classify(scored["prompt"])
    assert [prediction.label for prediction in found] == scored["answer"] == run.generate(scored["prompt"])
    assert [prediction.confidence for prediction in found] == pytest.approx(scored["confidence"], 1e-4)
    assert model.classify(scored["prompt"], base=True) != found == model.classify(scored["prompt"])
    rows = [{"user": "green", "text": text} for text in scored["prompt"]]  # as training would read them
    assert model.classify(rows) == found
    lines = "\n".join(scored["prompt"][:3])  # each without the turns before it
    printed = CliRunner().invoke(app, ["generate", run.path, "--json"], input=lines).stdout.splitlines()
    assert [json.loads(line)["confidence"] for line in printed] == pytest.approx(
        scored["confidence"][:3], 1e-4
    )
    for option in ({"temperature": 1}, {"max_new_tokens": 1}):
        with pytest.raises(orc.InputError, match=f"{next(iter(option))} has no use"):
            model.generate("red", **option)


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_is_still_a_classifier(run, tmp_path, merge):
    folder = orc.export(run, tmp_path / "out", merge=merge).path
    report = orc.evaluate(folder, data=tiny_data.write_jsonl(tmp_path / "rows.jsonl", HELD_OUT))
    assert report.scores["macro_f1"].tuned.value == pytest.approx(run.best.metrics["macro_f1"])
    assert "classifier with 4 labels" in Path(folder, "README.md").read_text()


def test_a_registered_model_answers_with_labels_and_leaves_other_models_alone(run, scored, tmp_path):
    other = orc.open_model(run)
    before = other.classify(scored["prompt"])
    model = mlflow.pyfunc.load_model(saved_for_mlflow(run, tmp_path / "saved"))
    assert list(model.predict(scored["prompt"])) == scored["answer"]
    assert model.predict(["dog " * 30])[0] in LABELS
    assert other.classify(scored["prompt"]) == before


@pytest.mark.acceptance
def test_a_registered_hybrid_and_another_both_keep_their_tree(tiny, tmp_path):
    run = classifier_run(tiny("qwen3_5"), tmp_path, {"train.max_steps": 1})
    other, prompts = orc.open_model(run), ["red", "one two"]
    before = other.classify(prompts)
    model = mlflow.pyfunc.load_model(saved_for_mlflow(run, tmp_path / "saved"))
    assert list(model.predict(prompts)) == [found.label for found in before]
    assert other.classify(prompts) == before


def test_another_model_has_no_labels_to_score(trained):
    with pytest.raises(orc.InputError, match="task: classify"):
        orc.open_model(trained).classify(["red"])
