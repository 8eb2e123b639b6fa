"""`compare`, against plain calculations on the rows that neither model was trained on."""

import json
import math
import shutil
import weakref
from pathlib import Path

import numpy as np
import pandas
import pytest
import transformers
from sklearn.metrics import f1_score

import orchestrator as orc
from orchestrator.inference import scoring
from orchestrator.inference.comparison.verdict import verdict_of
from orchestrator.inference.reports.base import Interval
from tests.orchestrator.inference.test_evaluation import cli
from tests.support import plain, tasks
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from workers.spec import Goal

ROWS = [row | {"completion": "yes no"} for row in tiny_data.rows(40)]
PAIRS = {"task": "dpo", "data.columns": {"prompt": "prompt", "chosen": "completion", "rejected": "rejected"}}


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    def train(settings=None, rows=ROWS[:8], held_out=ROWS[8:20], model=None):
        settings = {"train.max_steps": 1} | (settings or {})
        folder = tmp_path_factory.mktemp("compared")
        return finished_run(model or tiny(), folder, settings, rows, held_out, reads_files=True)

    return train


@pytest.fixture(scope="module")
def short(train):
    return train()


@pytest.fixture(scope="module")
def good(train):
    return train({"train.max_steps": 6, "train.lr": 0.02})


@pytest.fixture(scope="module")
def other(train):
    """It has other columns, a system prompt and a format, and trains on rows 16 to 23."""
    rows = [{"q": row["prompt"], "a": row["completion"]} for row in ROWS]
    reading = {
        "data.columns": {"completion": "a"},
        "data.format": {"prompt": "cat {q}"},
        "data.system": "sun",
    }
    return train(reading, rows[16:24], [*rows[:2], *rows[8:10], *rows[24:28]])


def as_other_renders(rows):
    return [row | {"prompt": f"cat {row['prompt']}", "system": "sun"} for row in rows]


def values(found, name="eval_loss"):
    return [found.scores[name].a.value, found.scores[name].b.value]


def written(path):
    return pandas.read_json(path, lines=True, precise_float=True)


def test_a_run_is_tied_with_itself(good):
    found = json.loads(cli("compare", good.path, f"{good.path}/adapter", "--rows", 3, "--json"))
    assert found["verdict"]["result"] == "tied" and not found["settings"] and not found["changes"]["rows"]
    assert found["scores"]["eval_loss"]["difference"] == {"value": 0, "low": 0, "high": 0}
    assert (found["data"]["rows"], found["data"]["unused"]) == (3, 9)


def test_a_good_run_beats_a_short_one_with_one_model_in_memory(short, good, tmp_path, monkeypatch):
    loaded, load = [], scoring.in_process_runner

    def load_alone(*arguments):
        assert not any(model() for model in loaded)
        runner = load(*arguments)
        loaded.append(weakref.ref(runner.engine.model))
        return runner

    monkeypatch.setattr(scoring, "in_process_runner", load_alone)
    found = orc.compare_runs(short, good, output=tmp_path / "rows.jsonl")
    assert values(found) == pytest.approx([short.best.eval_loss, good.best.eval_loss], rel=1e-5)
    assert found.verdict.result == "b" and "B is better, by eval loss" in repr(found) and len(loaded) == 2
    assert found.settings.keys() == {"train.lr", "train.max_steps", "steps"}  # the files are copies
    assert (found.changes.a_better, found.changes.b_better, len(found.changes.rows)) == (0, 12, 12)
    table = written(tmp_path / "rows.jsonl")
    assert np.average(table.b_loss, weights=table.tokens) == pytest.approx(good.best.eval_loss, rel=1e-5)
    assert table.b_answer.tolist() == good.generate(table.prompt.tolist()) != table.a_answer.tolist()


def test_each_renders_the_rows_that_neither_trained_on_its_own_way_and_swapping_mirrors(good, other):
    found, mirrored = orc.compare_runs(good, other), orc.compare_runs(other, good)
    rows = [*ROWS[8:16], *ROWS[24:28]]  # of which both held out two
    assert (found.data.rows, found.data.trained_on_by) == (12, {"a": 2, "b": 4})
    expected = [
        plain.saved_loss(good.best.path, rows),
        plain.saved_loss(other.best.path, as_other_renders(rows)),
    ]
    assert values(found) == pytest.approx(expected, rel=1e-5) and values(mirrored) == values(found)[::-1]
    there, back = (each.scores["eval_loss"].difference for each in (found, mirrored))
    assert (there.low, there.high) == pytest.approx((-back.high, -back.low), rel=1e-9)
    assert (found.verdict.result, mirrored.verdict.result) == ("a", "b")
    assert found.settings["data.system"] == {"a": None, "b": "sun"} and "data.train" in found.settings


def test_a_files_trained_rows_are_left_out_and_counted(good, other):
    found = orc.compare_runs(good, other, data=ROWS[6:18], rows=5)
    assert (found.data.rows, found.data.trained_on, found.data.unused) == (5, 4, 3)
    assert {row["prompt"] for row in found.changes.rows} < {row["prompt"] for row in ROWS[8:16]}
    assert found.verdict.result == "undecided" and found.scores["eval_loss"].difference.low > 0
    with pytest.raises(orc.InputError, match=r"A was trained on 8 and B on 0.*--data"):
        orc.compare_runs(good, other, data=ROWS[:8])
    with pytest.raises(orc.InputError, match="Use one of: eval_loss"):
        orc.compare_runs(good, good, metric="accuracy")


@pytest.mark.parametrize(
    ("goal", "difference", "prompts", "changed", "result"),
    [
        (Goal(), Interval(-2, -3, -1), 10, 6, "b"),
        (Goal("accuracy", "max"), Interval(-2, -3, -1), 10, 6, "a"),
        (Goal(), Interval(-2, -3, -1), 9, 9, "undecided"),
        (Goal(), Interval(-2, -3, -1), 500, 5, "undecided"),
        (Goal(), Interval(-2, -3, 1), 500, 50, "tied"),
        (Goal(), Interval(-2e-7, -3e-7, -1e-7), 500, 0, "tied"),
    ],
)
def test_a_winner_needs_an_interval_without_zero_and_enough_rows(goal, difference, prompts, changed, result):
    assert verdict_of(goal, difference, prompts, changed, is_same=False).result == result


@pytest.mark.acceptance
def test_a_run_inherits_the_rows_of_its_starting_adapter_under_another_system_prompt(train, other, short):
    later = train({"model.adapter": other.best.path, "data.system": "dog"}, ROWS[30:34], ROWS[34:38])
    found = orc.compare_runs(short, later, data=ROWS[14:32])
    assert found.data.trained_on_by == {"a": 0, "b": 10} and not found.notes


@pytest.mark.acceptance
def test_a_system_prompt_that_all_of_a_runs_rows_have_is_not_given_to_the_other(train):
    one, two = ([row | {"system": system} for row in ROWS] for system in ("red", "blue"))
    a, b = train({}, one[:8], one[8:14]), train({}, two[12:20], two[6:10])
    found = orc.compare_runs(a, b)
    expected = [plain.saved_loss(a.best.path, one[8:12]), plain.saved_loss(b.best.path, two[8:12])]
    assert found.data.rows == 4 and values(found) == pytest.approx(expected, rel=1e-5)


@pytest.mark.acceptance
def test_last_weeks_run_is_compared_though_its_file_has_changed(train, other):
    old = train()
    tiny_data.write_jsonl(Path(old.path).parents[1] / "train.jsonl", ROWS)
    found = orc.compare_runs(old, other)
    assert found.data.rows == 6 and found.notes == [
        "A's held-out rows are left out, since its data has changed."
    ]
    assert orc.compare_runs(old, old).data.rows == 12  # from the shards
    shutil.rmtree(Path(old.path).parent / ".shards")
    assert "Name a file" in cli("compare", old.path, old.path, status=2)


@pytest.mark.acceptance
def test_a_merged_export_is_tied_with_its_run_and_its_rows_are_not_known(good, tiny, tmp_path):
    merged = orc.export(good, tmp_path / "merged", merge=True).path
    found = orc.compare_runs(good, merged)
    assert found.verdict.result == "tied" and not found.changes.rows
    assert len(found.notes) == 1 and found.notes[0].startswith("B has no record")
    assert "Name a file with --data" in cli("compare", merged, tiny(), status=2)
    limit = {"eval.generation.max_new_tokens": 3}
    assert orc.compare_runs(merged, tiny(), data=ROWS[8:20], overrides=limit).verdict.result == "a"


@pytest.mark.acceptance
def test_across_tokenizers_the_loss_is_in_bits_per_byte(train, short, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "bytes")
    backend = json.loads((model / "tokenizer.json").read_text())
    backend["model"]["merges"] = []
    (model / "tokenizer.json").write_text(json.dumps(backend))
    bytewise = train(model=str(model))
    found, expected = orc.compare_runs(short, bytewise), []
    for run in (short, bytewise):
        labels = plain.labelled(transformers.AutoTokenizer.from_pretrained(run.best.path), ROWS[8])[1]
        expected.append(run.best.eval_loss * int((labels != -100).sum()) / math.log(2) / len("yes no"))
    assert list(found.scores) == ["bits_per_byte"] and found.verdict.mode == "min"
    assert values(found, "bits_per_byte") == pytest.approx(expected, rel=1e-5)


@pytest.mark.acceptance
def test_other_references_leave_the_loss_out_and_other_limits_leave_rows_out(train, short):
    formatted = train({"data.format": {"completion": "one {completion}"}})
    found = orc.compare_runs(short, formatted)
    assert list(found.scores) == ["exact_match"] and "different texts" in found.notes[0]
    narrow = train({"data.max_length": 30, "data.overlong": "truncate"})
    found = orc.compare_runs(short, narrow, data=[*ROWS[8:12], {"prompt": "1", "completion": "yes " * 40}])
    assert (found.data.rows, found.data.dropped) == (4, {"overlong": 1})
    assert found.data.first_drop.startswith("data line 5")


@pytest.mark.acceptance
def test_both_are_scored_by_the_metrics_of_either(train, tmp_path):
    runs = []
    for score, more in ((1, []), (2, ["valid_json"])):
        (file := tmp_path / f"{score}.py").write_text(
            f"def size(completions): return [{score}] * len(completions)"
        )
        runs.append(train({"eval.metrics": [{"function": f"{file}:size"}, *more]}))
    found = orc.compare_runs(*runs, metric="size_b")
    assert list(found.scores) == ["eval_loss", "size_a", "size_b", "valid_json"]
    assert (values(found, "size_a"), values(found, "size_b")) == ([1, 1], [2, 2])
    assert (found.verdict.metric, found.verdict.mode, found.verdict.result) == ("size_b", "max", "tied")


@pytest.mark.acceptance
def test_preference_runs_are_scored_against_a_reference_that_they_share(train, short, tiny):
    pairs = [row | {"rejected": "cat dog"} for row in ROWS]
    a, b = (train(PAIRS | {"objective.beta": beta}, pairs[:8], pairs[8:20]) for beta in (0.1, 0.5))
    found = orc.compare_runs(a, b)
    assert list(found.scores) == ["reward_accuracy", "log_ratio_margin"]
    own = [run.best.metrics["log_ratio_margin"] for run in (a, b)]
    assert values(found, "log_ratio_margin") == pytest.approx(own, abs=1e-4)
    mixed = orc.compare_runs(short, a)
    assert mixed.scores["log_ratio_margin"].b.value == pytest.approx(own[0], abs=1e-4)
    assert "do not suit both tasks" in mixed.notes[0]
    assert list(orc.compare_runs(short, a, data=ROWS[20:24]).scores) == ["eval_loss"]
    against_base = orc.compare_runs(tiny(), a, overrides={"eval.generation.max_new_tokens": 3})
    assert against_base.scores["logprob_margin"].difference.value == pytest.approx(own[0], abs=1e-4)


@pytest.mark.acceptance
def test_a_run_with_rewards_has_both_judged_by_them(train, short):
    rewarded = train(tasks.GRPO | {"objective.rewards": [{"pattern": "[a-m]"}]})
    found = orc.compare_runs(short, rewarded)
    assert list(found.scores) == ["reward", "regex"] and found.verdict.metric == "reward"
    assert found.scores["reward"].b.value == pytest.approx(rewarded.best.metrics["reward"])


@pytest.mark.acceptance
def test_a_run_keeps_its_format_when_rows_are_read_for_another_task(train, other, tiny, tmp_path):
    rewarded = train(tasks.GRPO | {"objective.rewards": ["exact_match"], "eval.generation.max_new_tokens": 6})
    orc.compare_runs(other, rewarded, data=ROWS[30:36], output=tmp_path / "rows.jsonl")
    table, model = written(tmp_path / "rows.jsonl"), orc.open_model(other)
    assert table.a_answer.tolist() == [model.generate(row["prompt"]) for row in ROWS[30:36]]
    pairs = [row | {"rejected": "cat dog"} for row in ROWS]
    preferring = train(PAIRS, pairs[:8], pairs[30:36])
    mixed = orc.compare_runs(other, preferring).scores["log_ratio_margin"].a.value
    rendered = as_other_renders(ROWS[30:36])
    tokenizer = transformers.AutoTokenizer.from_pretrained(other.best.path)

    def logprob(weights, completion):
        rows = [row | {"completion": completion} for row in rendered]
        return -plain.saved_loss(weights, rows) * int((plain.labelled(tokenizer, rows[0])[1] != -100).sum())

    tuned, base = (
        logprob(weights, "yes no") - logprob(weights, "cat dog") for weights in (other.best.path, tiny())
    )
    assert mixed == pytest.approx(tuned - base, abs=1e-4)


@pytest.mark.acceptance
def test_a_model_with_no_run_reads_the_columns_that_the_run_names(train, tiny):
    rows = [row | {"completion": "cat", "corrected": row["completion"]} for row in ROWS]
    run = train({"data.columns": {"prompt": "prompt", "completion": "corrected"}}, rows[:8], rows[8:12])
    found = orc.compare_runs(tiny(), run, overrides={"eval.generation.max_new_tokens": 3})
    assert values(found) == pytest.approx([run.base.eval_loss, run.best.eval_loss], rel=1e-5)


@pytest.mark.acceptance
def test_pretraining_runs_are_compared_by_document_whatever_their_blocks(train, tmp_path):
    texts = [{"text": f"{row['prompt']} {row['completion']}"} for row in tiny_data.rows(20)]
    a, b = (train({"task": "pretrain", "data.max_length": size}, texts[:8], texts[8:]) for size in (16, 200))
    found = orc.compare_runs(a, b, output=tmp_path / "rows.jsonl")
    assert written(tmp_path / "rows.jsonl").text.tolist() == [row["text"] for row in texts[8:]]
    whole = orc.evaluate(b, data=texts[8:], overrides={"task": "sft"}).scores["eval_loss"].tuned.value
    assert found.scores["eval_loss"].b.value == pytest.approx(whole, rel=1e-5)


@pytest.mark.acceptance
def test_a_classifier_and_a_model_that_generates_have_the_same_scores(train, tmp_path):
    rows = [{"text": row["prompt"], "label": ("yes", "no", "yes")[at % 3]} for at, row in enumerate(ROWS)]
    classifier = train({"task": "classify"}, rows[:8], rows[8:20])
    renamed = [{"prompt": row["text"], "completion": row["label"]} for row in rows]
    generating = train({"train.max_steps": 12, "train.lr": 0.02}, renamed[:8], renamed[14:26])
    found = orc.compare_runs(classifier, generating, metric="macro_f1", output=tmp_path / "rows.jsonl")
    table = written(tmp_path / "rows.jsonl")
    expected = [
        f1_score(table.reference, table[name].str.strip(), average="macro")
        for name in ("a_answer", "b_answer")
    ]
    assert len(table) == 18 and values(found, "macro_f1") == pytest.approx(expected)
    assert found.changes.column == "accuracy" and "a_confidence" in table and "b_confidence" not in table
    assert orc.compare_runs(classifier, generating).verdict.metric == "accuracy"
