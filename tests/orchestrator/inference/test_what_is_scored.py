"""Which models and rows stand behind the scores of `eval`, of a run and of `compare`."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.trained_rows import record_trained_rows
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.preparing import prepare_spec
from tests.support.previews import THINKING, chat
from tests.workers.model.test_special_tokens import CHATML
from workers.contract.protocol import Baseline
from workers.errors import InputError
from workers.runtime.worker import Worker
from workers.storage import Folder

LONG = "cat dog " * 30
SCORES = """
def asked(prompts, completions):
    assert prompts and all(prompt.startswith("one") for prompt in prompts), prompts
    return [1] * len(prompts)
"""


def two_runs(model, folder, settings, rows=local.TRAIN_ROWS):
    """A run, and another that goes on from its adapter."""
    for name in ("first", "second"):
        (folder / name).mkdir()
    first = finished_run(model, folder / "first", settings | {"train.lr": 0.02}, rows, rows)
    settings = {key: value for key, value in settings.items() if key == "task"}
    return first, finished_run(
        model, folder / "second", settings | {"model.adapter": first.best.path}, rows, rows
    )


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, CHATML], ids=["own template", "trained tokens"])
def test_the_base_is_the_base_and_the_starting_adapter_has_a_column(tiny, tmp_path, settings):
    first, second = two_runs(tiny(), tmp_path, settings)
    report = orc.evaluate(second)
    loss = report.scores["eval_loss"]
    assert (
        loss.start.value == pytest.approx(first.best.eval_loss, rel=1e-5) and loss.start.value < loss.base.low
    )
    job = local.make_job(
        tiny(), tmp_path / "job", {"model.adapter": first.best.path}, held_out=local.TRAIN_ROWS
    )
    in_a_run = Worker(job, local.Listener()).do(Baseline(without_adapter=True)).scores["eval_loss"]
    assert loss.base.value == pytest.approx(in_a_run, rel=1e-5)
    assert orc.compare([first, second])["start_eval_loss"][1] == second.start.eval_loss
    assert settings or loss.base.value == pytest.approx(first.base.eval_loss, rel=1e-5)
    assert loss.change.value == pytest.approx(loss.tuned.value - loss.base.value)
    assert loss.change_from_start.value == pytest.approx(loss.tuned.value - loss.start.value)
    assert "change from start" in repr(report) and report.missing_start is None


@pytest.mark.slow
def test_a_starting_adapter_that_was_replaced_or_deleted_is_named_and_not_scored(tiny, tmp_path):
    first, second = two_runs(tiny(), tmp_path, {}, local.TRAIN_ROWS[:2])
    shutil.copy(Path(second.best.path, "adapter_model.safetensors"), first.best.path)
    replaced = orc.evaluate(second)
    shutil.rmtree(first.path)
    report = orc.evaluate(second)
    assert report == replaced
    loss = report.scores["eval_loss"]
    assert (report.missing_start, loss.start) == (first.best.path, None)
    assert "`start` is missing" in repr(report)
    assert (loss.base.value, loss.tuned.value) == pytest.approx(
        (first.base.eval_loss, second.best.eval_loss), rel=1e-5
    )


@pytest.mark.slow
def test_preferences_are_scored_against_the_start_and_compare_shows_the_task(tiny, trained, tmp_path):
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "sun sun"}
        for row in local.TRAIN_ROWS
    ]
    pairs = [pair | {"completion": pair["chosen"]} for pair in pairs]
    _, second = two_runs(tiny(), tmp_path, {"task": "dpo"}, pairs)
    margin = orc.evaluate(second).scores["log_ratio_margin"]
    assert margin.base.value < margin.start.value == 0
    assert margin.tuned.value == pytest.approx(second.best.metrics["log_ratio_margin"], rel=1e-4)
    table = orc.compare([trained, second])
    assert list(table["task"]) == ["sft", "dpo"] and "objective.beta" in table
    assert not {"task", "start_eval_loss"} & set(orc.compare([trained, trained]))


def cutting(folder, **settings):
    (folder / "scores.py").write_text(SCORES)
    metric = [{"function": f"{folder}/scores.py:asked"}]
    limit = {"data.max_length": 40, "data.overlong": "truncate"}
    return limit | ({"objective.rewards": metric} if settings else {"eval.metrics": metric}) | settings


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", [tiny_data.TEMPLATE, THINKING], ids=["one sequence", "one for each reply"]
)
def test_a_chat_that_is_cut_before_its_last_reply_is_counted_and_not_answered(tiny, tmp_path, template):
    (tmp_path / "chat.jinja").write_text(template)
    run = finished_run(
        tiny(), tmp_path, {"model.chat_template": str(tmp_path / "chat.jinja")}, local.TRAIN_ROWS[:2]
    )
    rows = [chat("red", "no", LONG, "yes"), chat("one", "yes"), chat("one two", LONG)]
    report = orc.evaluate(run, data=rows, overrides=cutting(tmp_path))
    assert (report.data.rows, report.data.truncated, report.data.unscored) == (3, 2, 1)
    assert report.scores["asked"].tuned.value == 1 and "leave out 1 row" in repr(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_run_neither_scores_nor_samples_from_a_cut_prompt(tiny, tmp_path):
    settings = cutting(tmp_path, **{"objective.self_critical": {}, "objective.generation.max_new_tokens": 2})
    settings |= {"data.train_on": "all", "train.batch_size": 2, "train.epochs": 1}
    cut, whole = {"prompt": LONG, "completion": "no"}, {"prompt": "one", "completion": "yes"}
    job = local.make_job(tiny(), tmp_path / "some", settings, [cut, cut, cut, whole], [cut, whole])
    assert local.train(job)[-1]["asked"] == 1 and local.scored_rows(job)["asked"] == [None, 1]
    job = local.make_job(tiny(), tmp_path / "none", settings, [whole], [cut])
    with pytest.raises(InputError, match="every held-out row is truncated before its last reply"):
        Worker(job, local.Listener()).do(Baseline())


def test_a_file_that_is_scored_or_answered_cannot_end_a_turn(trained, tmp_path):
    file = tiny_data.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "cat<|end|>", "completion": "no"}])
    with pytest.raises(InputError, match=r"row 1: the text has <\|end\|>"):
        list(orc.open_model(trained).generate_file(file))
    with pytest.raises(InputError, match=r"line 1: the text has <\|end\|>"):
        orc.evaluate(trained, data=file)
    assert orc.evaluate(trained, data=file, overrides={"data.special_tokens": "allow"}).data.rows == 1


def test_a_file_of_prompts_in_another_encoding_is_refused_until_that_is_named(trained, tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes("příliš žluté".encode("cp1250"))
    model = orc.open_model(trained)
    with pytest.raises(InputError, match="set --encoding"):
        list(model.generate_file(file))
    with pytest.raises(InputError, match="not a known encoding"):
        list(model.generate_file(file, encoding="czech"))
    assert [row["prompt"] for row in model.generate_file(file, encoding="cp1250")] == ["příliš žluté"]


def test_rows_that_the_model_was_trained_on_are_counted(tiny, tmp_path):
    run = finished_run(tiny(), tmp_path)
    spec = read_spec(Folder(run.path))
    record_trained_rows(Folder(run.path), spec, prepare_spec(spec))
    report = orc.evaluate(run, data=[*local.EVAL_ROWS[:2], *local.TRAIN_ROWS[:3]])
    assert (report.data.overlap, report.data.first_overlap) == (3, "data line 3") and "Overlap" in repr(
        report
    )
    assert "Overlap" not in repr(orc.evaluate(run, data=local.EVAL_ROWS))
