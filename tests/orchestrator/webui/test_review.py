"""Each fault that the page reports before a run has a fix among its own controls."""

import html
import json
import re
import shutil
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import openpyxl
import pytest

from orchestrator.webui.column_mapping import DataFile, find_mapping, keep_choices, propose_task
from orchestrator.webui.form import Form, spec_tree
from orchestrator.webui.model_lock import MODEL_LOCK
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.review import review_steps
from tests.support import tiny as tiny_data

ROWS, PAIR = tiny_data.rows(20), {"prompt": "prompt", "completion": "completion"}
FORM = Form(model="tiny", path="rows.jsonl", columns=PAIR, rank=4, alpha=8, batch_size=2)
SPEC_WORDS = re.compile(
    r"\b(data|model|train|lora|sweep|eval|objective|compute)\.[a-z]|\btask:|--[a-z]|\bspec\b"
)
THINKING = tiny_data.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if enable_thinking and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
)


@pytest.fixture
def policy(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "tiny")
    return PathPolicy(tmp_path / "runs", (tmp_path,))


def reviewed(policy, form):
    """Returns the last review, and its words."""
    *_, review = review_steps(form, policy, threading.Event())
    return review, html.unescape(re.sub("<.*?>", "", review.message + review.findings))


def case(name, rows, advice, fix, marks=pytest.mark.acceptance, **changes):
    return pytest.param(rows, changes, advice, fix, id=name, marks=marks)


def with_row(**cells):
    return [*ROWS, ROWS[0] | {"prompt": "late"} | cells]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "changes", "advice", "fix"),
    [
        case("bad row", with_row(completion=""), "tick “Skip bad rows”", {"skip_bad_rows": True}, marks=()),
        case("first row", with_row(completion="")[::-1], "tick “Skip bad rows”", {"skip_bad_rows": True}),
        case("marker", with_row(prompt="<|user|>"), "“Allow chat markers in rows”", {"allow_markers": True}),
        case("one prompt", [ROWS[0]] * 9, "set “Held-out share” to 0", {"held_out": "0"}),
        case("search", ROWS, "Raise “Held-out share”", {"held_out": "0.2"}, held_out="0", search=True),
        case("share", ROWS, "“Held-out share” is 20", {"held_out": "0.2"}, held_out="20"),
        case("rate", ROWS, "“Learning rate” is 0", {"learning_rate": "1e-4"}, learning_rate="0"),
        case("rows", ROWS, "“Row limit” is -1", {"max_rows": 10}, max_rows=-1),
        case("length", ROWS, "Raise “Length limit”", {"max_length": 99}, max_length=4),
        case("cut", ROWS, "Set it to drop.", {"overlong": "drop"}, task="grpo", overlong="truncate"),
        case("no thinking", ROWS, "Untick “Turn thinking on”", {"thinking": False}, thinking=True),
        case(
            "reasoning",
            [row | {"reasoning": "one two three"} for row in ROWS],
            "Tick “Turn thinking on”",
            {"thinking": True},
            model="thinking",
        ),
        case(
            "late column",
            [*tiny_data.rows(1001), ROWS[0] | {"context": "a passage"}],
            "Set “Context column” to context",
            {"columns": PAIR | {"input": "context"}},
        ),
        case(
            "rating",
            [row | {"score": 1} for row in ROWS],
            "list it in “Columns to leave out”",
            {"ignored": ["score"]},
        ),
        case(
            "plain text",
            ROWS,
            "no place for “System prompt”. Empty that field",
            {"system": ""},
            **{"task": "pretrain", "shape": "text", "columns": {"text": "completion"}, "system": "sun"},
        ),
        case(
            "one label",
            [row | {"completion": "yes"} for row in ROWS],
            "set “Task” to “Write answers (SFT)”",
            {"task": "sft"},
            task="classify",
        ),
        case("no pairs", ROWS, "Choose the “Chosen column”", {"task": "sft"}, task="dpo"),
        case(
            "no reference",
            ROWS,
            "name it in “Answer column”",
            {"reward": "valid_json"},
            **{"task": "grpo", "columns": {"prompt": "prompt"}},
        ),
    ],
)
def test_a_fault_names_a_control_that_fixes_it(policy, tmp_path, rows, changes, advice, fix):
    tiny_data.tokenizer(THINKING).save_pretrained(shutil.copytree(tmp_path / "tiny", tmp_path / "thinking"))
    tiny_data.write_jsonl(tmp_path / "rows.jsonl", rows)
    review, words = reviewed(policy, form := replace(FORM, **changes))
    assert not review.has_passed and advice in words and not SPEC_WORDS.search(words), words
    review, words = reviewed(policy, replace(form, **fix))
    assert review.has_passed and "Time: about" in words and not SPEC_WORDS.search(words), words


def test_a_review_is_of_one_form_and_one_version_of_its_file(policy, tmp_path):
    tiny_data.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    review = next(review_steps(FORM, policy, threading.Event()))
    assert review.is_of(FORM, policy) and not review.is_of(replace(FORM, columns={}), policy)
    tiny_data.write_jsonl(tmp_path / "rows.jsonl", ROWS[1:])
    assert not review.is_of(FORM, policy)


@pytest.mark.slow
def test_a_visitor_who_leaves_does_not_wait_for_the_check(policy, tmp_path):
    tiny_data.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with MODEL_LOCK:
        steps = review_steps(FORM, policy, threading.Event())
        assert "Waiting" in next(step for step in steps if step.examples).message
        steps.close()


@pytest.mark.slow
def test_a_closing_page_ends_its_check(policy, tmp_path):
    tiny_data.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    (closing := threading.Event()).set()
    with pytest.raises(CancelledError):
        list(review_steps(FORM, policy, closing))


def test_an_uploaded_workbook_keeps_its_sheet_in_the_spec(policy):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("second")):
        for row in ([*PAIR], ["one", "two"]):
            sheet.append(row)
    policy.transfers.mkdir(parents=True)
    book.save(upload := policy.transfers / "book.xlsx")
    form = replace(FORM, path="", upload=str(upload))
    assert "Choose one under “Sheet”" in reviewed(policy, form)[1]
    (entry,) = spec_tree(replace(form, sheet="second"), policy, keep_upload=True)["data"]["train"]
    assert entry == {"path": str(policy.persist(upload)), "sheet": "second"}


def test_preference_pairs_are_proposed_for_dpo(tmp_path):
    row = {"question": "one", "chosen": "two", "rejected": "three"}
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert propose_task(DataFile(file)) == "dpo"
    roles = {"prompt": "question", "chosen": "chosen", "rejected": "rejected"}
    assert find_mapping(DataFile(file), "dpo").roles == roles


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, {"prompt": "a", "completion": "b"}),
        ({"prompt": "c", "completion": "a"}, {"prompt": "c", "completion": "a"}),
        ({"prompt": "c", "completion": "gone"}, {"prompt": "c", "completion": "b"}),
        ({"prompt": "b", "completion": "gone"}, {"prompt": "b", "completion": "a"}),
        ({"completion": None}, {"prompt": "a"}),
    ],
)
def test_chosen_columns_stay_where_they_exist_and_the_rest_are_proposed(chosen, expected):
    assert keep_choices(chosen, {"prompt": "a", "completion": "b"}, ["a", "b", "c"]) == expected
