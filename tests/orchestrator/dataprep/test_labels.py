"""How a classifier's rows are read, held out and reported, and when the task is proposed."""

import json
from collections import Counter

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.preflight.label_guess import count_labels
from tests.support.preparing import prepare_rows
from tests.support.tiny import write_jsonl
from workers.data.shards import SplitReader
from workers.data.sources import find_sources
from workers.sections import Data


def rows_of(labels, names=("prompt", "completion")):
    return [dict(zip(names, (f"text {n}", label), strict=True)) for n, label in enumerate(labels)]


def replies(split):
    return Counter(example.reply for example in SplitReader(split).take(range(split.rows)))


def test_rare_labels_stay_in_training(tiny, tmp_path):
    rows = rows_of(["common"] * 40 + [f"rare {n}" for n in range(12) for _ in range(1 + n % 4)])
    classify, sft = (
        prepare_rows(tiny(), tmp_path, [rows], task=task, eval_fraction=0.3) for task in ("classify", "sft")
    )
    assert replies(classify.eval) == {"common": 21} and len(classify.labels) == 13
    assert len(replies(sft.eval)) > 1


def test_if_all_labels_are_rare_each_keeps_a_row(tiny, tmp_path):
    rows = rows_of([f"label {n}" for n in range(10)] * 2)
    prepared = prepare_rows(tiny(), tmp_path, [rows], task="classify", eval_fraction=0.45)
    assert prepared.eval.rows == 9 and len(replies(prepared.train)) == 10


def test_labels_that_look_alike_and_untrained_ones_are_reported_with_their_place(tiny, tmp_path):
    held_out = write_jsonl(
        tmp_path / "eval.jsonl", [{"prompt": "a", "completion": "yes"}, {"prompt": "b", "completion": "new"}]
    )
    rows = rows_of(["yes", "top up", "yes", "top up", "Yes", "topup", " yes "])
    prepared = prepare_rows(tiny(), tmp_path, [rows], task="classify", eval=held_out)
    assert prepared.labels == ("Yes", "top up", "topup", "yes") and replies(prepared.train)["yes"] == 3
    notes = "\n".join(prepared.notes).replace(f"{tmp_path}/", "")
    for part in ('" yes " (1 row, first 0.jsonl line 7)', '"yes" and "Yes" (1 row, first 0.jsonl line 5)'):
        assert part in notes
    assert (
        '"top up" and "topup"' in notes
        and 'lacks their label: "new" (1 row, first eval.jsonl line 2)' in notes
    )
    spec = {
        "task": "classify",
        "model": {"name": tiny()},
        "data": {"train": tmp_path / "0.jsonl", "eval": held_out},
    }
    assert [problem.message for problem in orc.check(spec).problems if problem.kind == "labels"] == [
        *prepared.notes[1:]
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["yes", "yes "] * 4, 'every training row has the label "yes"'), ("abcdefgh", "no label has two")],
)
def test_rows_that_cannot_make_a_classifier_are_refused(tiny, tmp_path, labels, message):
    with pytest.raises(orc.InputError, match=message):
        prepare_rows(tiny(), tmp_path, [rows_of(labels)], task="classify")


@pytest.mark.parametrize(
    "content",
    [
        "text,label\nred,1\n",
        "Category;id;Review\n1;7;red\n",
        "note,sentence,intent\nx,red,1\n",
        "question,answer\nred,1\n",
    ],
)
def test_the_usual_columns_need_no_naming(show, content):
    assert show(content, "task=classify", name="rows.csv") == show([{"prompt": "red", "completion": "1"}])


@pytest.mark.parametrize(
    ("content", "name", "setting", "message"),
    [
        ("text,label,category\nred,a,b\n", "rows.csv", "name=a", "data.columns"),
        ("red\n\nblue\n", "rows.txt", "name=a", "rows.txt"),
        (rows_of("ab"), "rows.jsonl", "data.overlong=truncate", "cut off the label"),
        (rows_of("ab"), "rows.jsonl", "eval.generation.max_new_tokens=3", "has no effect"),
        (rows_of("ab"), "rows.jsonl", "eval.metrics=[{name: accuracy, pattern: a}]", "another with name"),
    ],
)
def test_what_a_classifier_cannot_use_is_refused(invoke, content, name, setting, message):
    done = invoke(content, "task=classify", setting, name=name)
    assert done.exit_code == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("answers", "count"),
    [
        (["spam"] * 2500 + ["ham"] * 3, 2),
        ([1, 2, 3, 4, 5] * 4, 5),
        ([n % 40 for n in range(400)], 0),
        ([f"answer {n}" for n in range(20)], 0),
        (["Yes"] * 10 + [f"Name {n}" for n in range(6)], 0),
        (["I am a model that was trained by researchers.", "Goodbye"] * 10, 0),
        ([json.dumps({"ok": n % 2}) for n in range(20)], 0),
    ],
    ids=["sorted", "stars", "sums", "distinct", "open", "sentences", "json"],
)
def test_only_few_short_repeated_answers_look_like_labels(tmp_path, answers, count):
    assert (
        count_labels(find_sources(Data(train=write_jsonl(tmp_path / "rows.jsonl", rows_of(answers)))))
        == count
    )


@pytest.mark.parametrize("names", [("text", "category"), ("prompt", "completion")])
def test_init_proposes_the_task(tiny, tmp_path, names):
    data, spec = (
        write_jsonl(tmp_path / "rows.jsonl", rows_of(["yes", "no"] * 6, names)),
        tmp_path / "job.yaml",
    )
    done = CliRunner().invoke(app, ["init", data, "--model", tiny(), "--output", str(spec)])
    assert "task is classify: the answers look like 2 labels" in done.output
    assert orc.load_spec(spec, {"sweep.metric": "macro_f1"}).goal.mode == "max"
