"""A column that changes a row's meaning is read, or the file is refused until the spec says what it is."""

import json

import pytest

import orchestrator as orc
from orchestrator.preflight.column_guess import with_other_roles
from orchestrator.preflight.init_spec import write_initial_spec
from tests.support.previews import answers, chat, refusal, texts
from tests.support.tiny import TEMPLATE, write_jsonl
from workers.data.formats.left_out import refuse_left_out
from workers.data.sources import find_sources
from workers.sections import Data
from workers.tasks import TASKS

PAIR = {"question": "q", "answer": "a"}
REASONS = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")


@pytest.fixture
def left_out(tmp_path):
    """The error for the first row that has a column left out, if any has."""

    def left_out(*rows, task="sft", **keys):
        data = Data(train=write_jsonl(tmp_path / "rows.jsonl", list(rows)), **keys)
        (source,) = find_sources(data, TASKS[task].dataset_type)
        try:
            for record in source.records():
                refuse_left_out(record.place, record.parse(), source.columns, source.formats, source.config)
        except orc.InputError as error:
            return str(error)
        return None

    return left_out


@pytest.mark.parametrize("name", ["system_prompt", "System Message", "systemInstruction", "instructions"])
def test_a_system_prompt_is_read_under_its_usual_names(show, name):
    assert show([PAIR, PAIR | {name: "s"}]) == show([chat("q", "a"), chat("q", "a", system="s")])


@pytest.mark.parametrize("history", [[["one", "two"]], chat("one", "two")["messages"]])
def test_a_history_is_read_beside_any_prompt(show, history):
    assert show([{"query": "q", "reply": "a", "history": history}]) == show([chat("one", "two", "q", "a")])


MEANINGFUL = [
    (PAIR, "context", "The ferry leaves at six.", "data.columns.input: context"),
    (PAIR, "Retrieved_Passages", ["one", "two"], "what the prompt is about"),
    (PAIR, "choices", ["a", "b"], "what the prompt is about"),
    (PAIR, "option_b", 12, "what the prompt is about"),
    (PAIR, "text", "The ferry leaves at six.", "what the prompt is about"),
    (PAIR, "chat_history", [["one", "two"]], "data.columns.history: chat_history"),
    (PAIR, "history", "User: one\nBot: two", "earlier turns"),
    (PAIR, "tools", '[{"name": "fare"}]', "data.columns.tools: tools"),
    (PAIR, "conversations", chat("q", "a", "one", "two")["messages"], "{messages: conversations}"),
    (PAIR, "Complex_CoT", "First the tide.", "data.columns.reasoning"),
    (PAIR, "is_correct", "No", "data.columns.label: is_correct"),
    (PAIR, "kto_tag", 0, "the answer is bad"),
    (PAIR, "helpfulness", 2, "a rating"),
    (PAIR, "audio", {"array": [0.5], "sampling_rate": 8000}, "audio or video"),
    (PAIR, "file_name", "clips/7.mp4", "audio or video"),
    (PAIR, "photo", "scans/7.jpg", "an image"),
    (PAIR | {"system": "s"}, "system_prompt", "Be terse.", "a system prompt"),
    (chat("q", "a"), "label", False, "the answer is bad"),
    (chat("q", "a"), "documents", [{"text": "Six."}], "Move it into the messages"),
    (chat("q", "a"), "videos", ["v_7"], "audio or video"),
    (chat("q", "a"), "previous_response_id", "resp_1", "earlier turns"),
    (chat("q", "a", "one"), "response", "two", "{prompt: messages, completion: response}"),
    (chat("q", "a", "one"), "chosen", "two", "task: dpo"),
]


@pytest.mark.parametrize(("row", "name", "cell", "advice"), MEANINGFUL, ids=[case[1] for case in MEANINGFUL])
def test_a_meaningful_column_is_refused_until_it_is_ignored(left_out, row, name, cell, advice):
    message = left_out(row | {name: cell})
    assert message.startswith(f'line 1: column "{name}"') and advice in message
    assert left_out(row | {name: cell}, ignore_columns=[name.upper()]) is None


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"id": 7, "category": "ferries", "source": "scan.png", "context_length": 9, "video_id": "v7"},
        PAIR | {"context": " ", "choices": [], "reasoning": None, "audio": False, "image": "ubuntu:22"},
        chat("q", "a") | {"thinking": {"type": "enabled", "budget_tokens": 1024}, "reasoning": "on"},
        PAIR | {"label": "billing", "is_correct": True},
        {"question": "Six boats.\n How many?", "answer": "a", "context": "Six  boats."},
        {"instruction": "q", "input": "i", "output": "a", "text": "### Task: q\ni\n### Reply: a"},
        chat("q", "a") | {"prompt": "Q?", "answer": "A.", "text": "<s>…"},
    ],
    ids=["metadata", "empty", "settings", "good", "already shown", "a rendering", "copies of a chat"],
)
def test_a_column_that_changes_nothing_is_no_error(left_out, row):
    assert left_out(row) is None


def test_what_is_said_of_a_reply_is_left_to_the_rewards(left_out):
    row = PAIR | {"solution": "First the tide.", "label": False}
    assert left_out(row, task="grpo") is None and "context" in left_out(row | {"context": "c"}, task="grpo")


def test_naming_the_main_columns_leaves_out_the_others_of_the_first_rows(left_out):
    columns = {"prompt": "question", "completion": "answer"}
    assert left_out(PAIR | {"context": "c", "label": 0, "image": "a.png"}, columns=columns) is None
    assert '"label"' in left_out(PAIR | {"label": False}, columns=columns)
    assert '"image"' in left_out(
        {"question": "Is <image> old?", "answer": "a", "image": "a.png"}, columns=columns
    )
    assert "line 1003" in left_out(*[PAIR] * 1002, PAIR | {"context": "c"}, columns=columns)


@pytest.mark.parametrize("name", ["context", "system_prompt"])
def test_a_column_that_first_appears_late_is_refused(left_out, name):
    assert f'line 1003: column "{name}"' in left_out(*[PAIR] * 1002, PAIR | {name: "Six boats."})


def test_plain_text_that_later_has_labels_is_refused(left_out):
    rows = {"text": "q"}, {"text": "r", "label": "billing"}
    assert "{prompt: text, completion: label}" in left_out(*rows)
    assert left_out(*rows, columns={"text": "text"}) is None and left_out(*rows, task="pretrain") is None


def test_skipping_bad_rows_does_not_hide_a_column_and_one_role_can_be_named_alone(invoke, show):
    rows = [PAIR | {"context": "c", "system": "s"}]
    assert 'line 1: column "context"' in refusal(invoke(rows, "data.bad_rows=skip"))
    assert show(rows, "data.columns.input=context") == show([chat("q\n\nc", "a", system="s")])
    assert show(rows, "data.ignore_columns=[context, system]") == show([PAIR])
    assert "input has no place" in refusal(
        invoke([chat("q", "a") | {"context": "c"}], "data.columns.input=context")
    )


def test_answers_marked_bad_are_dropped_and_counted(invoke, show):
    marks = {"one": True, "two": False, "cat": "good", "dog": 0}
    rows = [chat("q", answer) | {"label": mark} for answer, mark in marks.items()]
    assert answers(show(rows, "data.columns.label=label")) == ["one", "cat"]
    assert invoke(rows, "data.columns.label=label").stderr.count("Dropped (marked_bad)") == 2
    assert "neither good nor bad" in refusal(invoke([PAIR | {"label": 3}], "data.columns.label=label"))


def test_a_reasoning_column_is_trained_before_the_reply(show):
    rows = [PAIR | {"rationale": "Because. "}]
    assert answers(show(rows, "data.columns.reasoning=rationale", template=REASONS)) == ["Because. a"]


@pytest.mark.parametrize("prompt", ["<image>\nWho?", "Who?\n<image>", "<audio>Who?", "<video>\nWho?"])
def test_a_prompt_whose_media_is_missing_is_a_bad_row(invoke, prompt):
    assert "is read for it" in refusal(invoke([chat(prompt, "a")]))


def test_a_question_about_an_html_tag_is_text(show):
    prompts = ["<video> or <audio>?", "<audio>Sorry</audio> is silent", "Is <image> a tag?"]
    assert len(texts(show([chat(prompt, "a") for prompt in prompts]))) == 3


def test_a_pair_of_whole_chats_cannot_lose_its_input(invoke):
    sides = {"chosen": chat("q", "yes")["messages"], "rejected": chat("q", "no")["messages"]}
    row = {"instruction": "q", "input": "more"} | sides
    assert 'without what is in "input"' in refusal(invoke([row], "task=dpo"))


@pytest.fixture
def init(tiny, tmp_path):
    """Writes a spec for these rows. Returns it with what was printed."""

    def init(rows):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        path, notes = write_initial_spec(data, tiny(), tmp_path / "job.yaml")
        return orc.load_spec(path), "\n".join(notes)

    return init


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR | {"context": "c"}, {"columns": {"input": "context"}}),
        (
            PAIR | {"context": "c", "choices": "d"},
            {"format": {"prompt": "{question}\n\n{context}\n\n{choices}"}},
        ),
        (PAIR | {"score": 4, "rationale": "It is late."}, {"ignore_columns": ["score", "rationale"]}),
        ({"conversation": chat("q", "a")["messages"], "turn": 1}, {"columns": {"messages": "conversation"}}),
        (chat("q") | {"response": "two"}, {"columns": {"prompt": "messages", "completion": "response"}}),
        (
            {"system_prompt": "s", "ticket": "q", "resolution": "a", "is_public": True},
            {"columns": {"prompt": "ticket", "completion": "resolution", "system": "system_prompt"}},
        ),
    ],
    ids=["a passage", "two passages", "no role", "a chat", "a reply beside a chat", "other names"],
)
def test_init_writes_its_guess_for_each_column(init, row, expected):
    spec, notes = init([row])
    found = spec.data.model_dump(include={"columns", "format", "ignore_columns"}, exclude_defaults=True)
    assert found == expected and all(f"data.{key} is" in notes for key in expected)


def test_init_drops_the_answers_marked_bad_and_skips_nothing_else(init):
    spec, _ = init([PAIR | {"label": number == 0} for number in range(4)])
    assert (spec.data.columns.named, spec.data.bad_rows) == ({"label": "label"}, "error")


def test_init_holds_out_chats_that_share_only_a_greeting(init):
    spec, _ = init([chat("Hello", "Hi", f"Boat {number}?", "a") for number in range(20)])
    assert spec.data.eval_fraction == "auto"


def test_init_finds_pairs_beside_a_conversation(init):
    sides = {"chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}}
    spec, _ = init([chat("cat") | sides, chat("one", "two", "dog") | sides])
    assert (spec.task, spec.data.bad_rows) == ("dpo", "error")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"instruction": "q", "cases": [{"input": "i", "output": "a"}], "is_new": True}], '"output" nested'),
        (
            [{"id": 1, "translation": {"en": "cat", "fr": "chat"}}],
            'Column "translation" has "en", "fr" nested',
        ),
        (
            [{"question": "q", "context": "c", "answers": {"text": ["a"], "answer_start": [0]}}],
            '"answers" has',
        ),
        ([{"file_name": "7.flac", "transcription": "Six boats."}], "audio or video"),
        ([{"image": "7.png", "caption": "Six boats."}], "for a vision-language model"),
        ([chat("q", "a") | {"audios": ["7.wav"]}], "audio or video"),
        ([PAIR, {"question": "q"}, {"question": "r"}], "2 of the first 3 rows cannot be used"),
    ],
)
def test_init_writes_no_spec_that_would_train_on_something_else(init, tmp_path, rows, message):
    with pytest.raises(orc.InputError, match=message):
        init(rows)
    assert not (tmp_path / "job.yaml").exists()


@pytest.mark.parametrize(("with_tools", "is_replaced"), [(2, False), (6, True)])
def test_init_keeps_a_template_that_fails_on_few_rows_and_names_the_first(init, with_tools, is_replaced):
    rows = [chat(f"{number}", "a") for number in range(10)]
    for row in rows[3 : 3 + with_tools]:
        row["tools"] = json.dumps([{"name": "fare"}])
    spec, notes = init(rows)
    assert (spec.model.chat_template == "chatml") == is_replaced
    assert ("rows.jsonl line 4: the chat template" in notes) != is_replaced


def test_the_page_is_given_the_roles_of_the_other_columns(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"x": "q", "y": "a", "context": "c", "system": "s"}])
    columns = {"prompt": "x", "completion": "y"}
    assert with_other_roles(Data(train=path, columns=columns)) == columns | {
        "input": "context",
        "system": "system",
    }
