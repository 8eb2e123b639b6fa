"""Every way to write a conversation gives the same tokens, and only its replies are trained."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import tiny as tiny_data
from tests.support.previews import THINKING, answers, chat, refusal, texts
from tests.support.tiny import TEMPLATE

CHATML = "model.chat_template=chatml"
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
ADD = {
    "name": "add",
    "parameters": {"type": "object", "properties": {key: {"type": "number"} for key in "ab"}},
}


def calling(function, arguments, **reply):
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "user", "content": "q"},
            {"role": "assistant", "tool_calls": [call], **reply},
            {"role": "tool", "content": "result"},
            {"role": "assistant", "content": "done"},
        ],
    }


@pytest.fixture
def tiny(tiny):
    """With room for the descriptions of tools."""
    return lambda: tiny("mamba")


def test_a_call_is_the_same_as_text_or_as_an_object_and_its_result_is_not_trained(show):
    oslo = {"city": "Tromsø"}
    rows = [calling(WEATHER, oslo), calling(WEATHER, json.dumps(oslo)), calling(WEATHER, oslo, content=None)]
    first, *others = show(rows, CHATML)
    assert others == [first, first] and "None" not in first[0]["text"]
    assert first[0]["trained"] == [
        '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call><|im_end|>',
        "done<|im_end|>",
    ]
    assert json.dumps(WEATHER) in first[0]["text"] and "tool\nresult" in first[0]["text"]


def test_no_row_shows_the_keys_of_anothers_tools(show, tmp_path):
    rows = [calling(WEATHER, {"city": "Oslo"}), calling(ADD, {"a": 1, "b": 2})]
    alone = [show([row], CHATML)[0] for row in rows]
    assert show(rows, CHATML) == alone and '"a"' not in texts(alone)[0] and "city" not in texts(alone)[1]
    for row in rows:
        row["messages"][1]["content"] = None
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert "'a': None" in str(pq.read_table(tmp_path / "rows.parquet").to_pylist())  # the trap is set
    assert show(None, CHATML, name="rows.parquet") == alone


CALLS = "{% for call in m.tool_calls or [] %}{{ call.function.name }} ARGUMENTS{% endfor %}{{ m.content }}"


@pytest.mark.parametrize(
    "arguments", ["{{ call.function.arguments | tojson }}", "{{ call.function.arguments }}"]
)
def test_arguments_are_encoded_once_whichever_form_the_template_takes(show, arguments):
    template = "{{ tools | tojson }}" + TEMPLATE.replace(
        "{{ m.content }}", CALLS.replace("ARGUMENTS", arguments)
    )
    assert answers(show([calling(ADD, '{"a": 1}')], template=template)) == ['add {"a": 1}', "done"]


@pytest.mark.parametrize(
    ("template", "left_out"),
    [
        (TEMPLATE, "the row's tools"),
        ("{{ tools }}" + TEMPLATE, "a call to a tool"),
        (
            "{{ tools }}"
            + TEMPLATE.replace(
                "{{ m.content }}", "{{ m.tool_calls | default('') | tojson }}{{ m.content }}"
            ).replace("in messages", "in messages if m.role != 'tool'"),
            "the tool message",
        ),
    ],
)
def test_a_template_that_would_drop_part_of_a_row_is_refused_with_the_way_out(invoke, template, left_out):
    message = refusal(invoke([calling(ADD, {"a": 1})], template=template))
    assert f"line 1: the chat template leaves out {left_out}. Set model.chat_template: chatml" in message


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


def test_sharegpt_has_the_ids_of_its_openai_form(show):
    ours = [
        sharegpt(("system", "s"), ("human", "q"), ("gpt", "a")),
        sharegpt(
            ("human", "q"),
            ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
            ("observation", "result"),
            ("gpt", "done"),
            tools=json.dumps([ADD]),
        ),
    ]
    assert show(ours, CHATML) == show([chat("q", "a", system="s"), calling(ADD, {"a": 1})], CHATML)


def test_an_unknown_role_is_reported_with_its_row(invoke):
    rows = [sharegpt(("human", "q"), ("gpt", "a")), sharegpt(("narrator", "n"), ("human", "q"), ("gpt", "a"))]
    assert 'rows.jsonl line 2: message 1 has the role "narrator"' in refusal(invoke(rows))


PARTS = [{"type": "text", "text": "q\n"}, {"type": "text", "text": "\nmore"}]
REPLY = {"role": "assistant", "content": "a"}
SAME = {
    "Alpaca": ({"instruction": "q", "input": "more", "output": "a"}, []),
    "beside a count": ({"question": "q\n\nmore", "answer": "a", "Messages": 2}, []),
    "rarer names": ({"query": "q\n\nmore", "reply": "a"}, []),
    "content parts": (chat(PARTS, [{"type": "text", "text": "a"}]), []),
    "JSON in a cell": ({"messages": json.dumps(chat("q\n\nmore", "a")["messages"])}, []),
    "messages as halves": ({"prompt": chat("q\n\nmore")["messages"], "completion": "a"}, []),
    "halves as JSON in cells": (
        {"prompt": json.dumps(chat("q\n\nmore")["messages"]), "completion": json.dumps([REPLY])},
        [],
    ),
    "a wrapped prompt and a bare reply": ({"input": chat("q\n\nmore"), "output": REPLY}, []),
    "ShareGPT halves": ({"prompt": sharegpt(("human", "q\n\nmore"))["conversations"], "answer": "a"}, []),
    "Alpaca with a formatted answer": (
        {"instruction": "q", "input": "more", "output": "a"},
        ["data.format.completion={output}"],
    ),
    "a system column inside a format": (
        {"system": "q", "body": "more", "answer": "a"},
        ["data.format.prompt={system}\n\n{body}"],
    ),
    "a formatted prompt": (
        {"Title": "q", "body": "more", "answer": "a"},
        ["data.format.prompt={title}\n\n{body}"],
    ),
    "mapped": ({"x": "q\n\nmore", "y": "a"}, ["data.columns={prompt: x, completion: y}"]),
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_tokens_of_the_plain_one(show, form):
    row, arguments = SAME[form]
    assert show([row], *arguments) == show([chat("q\n\nmore", "a")])


def test_alpacas_input_and_history_may_be_in_some_rows_only(show):
    rows = [{"instruction": "q", "output": "a"}]
    rows += [{"instruction": "q", "input": "i", "output": "a", "history": [["one", "two"]]}]
    assert show(rows) == show([chat("q", "a"), chat("one", "two", "q\n\ni", "a")])


def test_json_that_is_no_half_of_a_chat_stays_text(show):
    transcript, record = json.dumps(chat("q", "a")["messages"]), '{"role": "cook", "content": "soup"}'
    assert show([{"prompt": transcript, "completion": record}]) == show([chat(transcript, record)])


def test_tools_reach_the_model_wherever_a_row_has_them(show):
    row = calling(ADD, {"a": 1})
    (question, *rest), tools = row["messages"], row["tools"]
    for first, later in [
        (chat("q", "a"), {"messages": row["messages"], "functions": [ADD]}),
        (
            {"prompt": [question], "completion": "a"},
            {"prompt": [question], "completion": rest, "tools": tools},
        ),
        ({"input": "q", "output": "a"}, {"input": {"messages": [question], "tools": tools}, "output": rest}),
    ]:
        assert show([first, later], CHATML) == show([chat("q", "a"), row], CHATML), later


def test_results_follow_the_order_of_their_calls(show):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"from {name}"} for name in "gf"]
    messages = [*chat("q")["messages"], {"role": "assistant", "tool_calls": calls}, *results, REPLY]
    (text,) = texts(show([{"messages": messages}], CHATML))
    assert text.index("from f") < text.index("from g")


def test_a_column_that_only_later_rows_have_is_used_or_listed(show, invoke):
    rows = [{"Instruction": "q", "Output": "a"}]
    rows += [rows[0] | {"Input": "i", "System": "s", "topic": "c"}]
    assert show(rows) == show([chat("q", "a"), chat("q\n\ni", "a", system="s")])
    assert invoke(rows).stderr == "Columns that the model does not see: topic.\n"
    done = invoke(rows, "data.columns={prompt: instruction, input: contxt, completion: output}")
    assert 'has no "contxt" in its first rows. Check data.columns.input.' in done.stderr


@pytest.mark.parametrize(("template", "cause"), [("\n", "is empty"), ("{{ 1 / 0 }}", "division by zero")])
def test_a_broken_template_is_refused_with_the_cause(invoke, template, cause):
    assert cause in refusal(invoke([chat("q", "a")], template=template))


def test_a_format_string_keeps_cells_as_text_and_names_a_missing_column(show, invoke):
    row, setting = (
        [{"prompt": "q", "kind": "{prompt}", "n": 1.5}],
        'data.format.completion={{"k": "{kind}"}} {%s}',
    )
    assert answers(show(row, setting % "n")) == ['{"k": "{prompt}"} 1.5']
    assert 'data.format.completion has "m"' in refusal(invoke(row, setting % "m"))
    assert 'has "kind.__class__"' in refusal(invoke(row, setting % "kind.__class__"))


def test_sources_of_different_shapes_are_mixed(show, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nq,one\n")
    (tmp_path / "b.txt").write_text("two\n")
    entry = {"path": f"{tmp_path}/a.csv", "columns": {"prompt": "text", "completion": "label"}}
    listed = json.dumps([entry, f"{tmp_path}/b.txt", f"{tmp_path}/rows.jsonl"])
    assert answers(show([chat("q", "three")], f"data.train={listed}")) == ["one", "two</s>", "three"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": [{"type": "image_url", "image_url": {}}]}, 'has a part of type "image_url"'),
        (
            {"content": "a", "reasoning_content": "r"},
            'has "reasoning_content", which the chat template leaves',
        ),
        ({"content": "a", "weight": 0}, 'every reply has the "weight" 0'),
        ({"tool_calls": [{"name": "f", "arguments": "{oops"}]}, "is not valid JSON"),
    ],
)
def test_a_reply_that_cannot_be_trained_as_written_is_refused(invoke, message, cause):
    row = {"messages": [*chat("q")["messages"], {"role": "assistant"} | message]}
    assert cause in refusal(invoke([row]))


PIECES = [
    *tiny_data.WORDS,
    " ",
    " ",
    "\n",
    "é",
    "猫",
    "🙂",
    "assistant",
    "user\n",
    "Answer: ",
    '"',
    "{{",
    "<",
]


def random_chat(draw):
    text = lambda: "".join(draw.choices(PIECES, k=draw.randint(0, 3))) + draw.choice(PIECES[:11])  # noqa: E731
    messages = [{"role": "system", "content": text()}] * draw.randint(0, 1)
    for _ in range(draw.randint(1, 4)):
        messages += [{"role": "user", "content": text()} for _ in range(draw.choice([1, 1, 2]))]
        reply = draw.choice([text() + draw.choice(["", " ", "\n"]), messages[-1]["content"]])
        messages.append({"role": "assistant", "content": reply} | draw.choice([{}, {}, {"weight": 0}]))
    messages[-1].pop("weight", None)
    return {"messages": messages}


@pytest.mark.parametrize(
    ("template", "arguments", "form"),
    [
        (None, [], "{}<|end|>"),
        (None, [CHATML], "{}<|im_end|>"),
        (None, ["model.chat_template=zephyr"], "{}</s>"),
        (THINKING, [], "<think></think>{}<|end|>"),
    ],
    ids=["own", "chatml", "zephyr", "rewriting"],
)
def test_any_conversations_trained_spans_are_exactly_its_replies(show, template, arguments, form):
    rows = [random_chat(random.Random(seed)) for seed in range(150)]
    for row, example in zip(rows, show(rows, *arguments, template=template), strict=True):
        replies = [turn for turn in row["messages"] if turn["role"] == "assistant" and turn.get("weight", 1)]
        spans = [span for sequence in example for span in sequence["trained"]]
        assert spans == [form.format(turn["content"]) for turn in replies], row
        assert all(turn["content"] in example[-1]["text"] for turn in row["messages"]), row


def test_a_column_that_only_shares_a_name_with_a_part_is_left_unused(show):
    pair, chat = {"instruction": "cat", "output": "no"}, [{"role": "user", "content": "cat"}]
    chat.append({"role": "assistant", "content": "no"})
    assert show([pair | {"history": "edited twice"}]) == show([pair])
    assert show([{"messages": chat, "functions": "sales, support"}]) == show([pair])
