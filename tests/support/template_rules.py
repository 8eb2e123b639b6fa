"""Rows of each kind, and the three rules for their tokens, checked with transformers' own rendering alone."""

import json
import re
from contextlib import suppress
from itertools import groupby, product

from jinja2 import TemplateError

from workers.data.readers import Record
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder
from workers.sections import Columns, Data
from workers.tasks import TASKS

_SCHEMA = {"type": "object", "properties": {"line": {"type": "string", "description": "Which"}}}
TOOLS = [
    {"type": "function", "function": {"name": "next_tram", "description": "When", "parameters": _SCHEMA}}
]
_OPENERS, _CLOSERS = ("<think>", "[THINK]", "<|channel>"), ("</think>", "[/THINK]", "<channel|>")
_THOUGHT_TAGS = re.compile("|".join(map(re.escape, _OPENERS + _CLOSERS)))


def user(text):
    return {"role": "user", "content": text}


def reply(text, reasoning=None, lines=()):
    calls = [
        {
            "id": f"call_for_{line}",
            "type": "function",
            "function": {"name": "next_tram", "arguments": {"line": line}},
        }
        for line in lines
    ]
    message = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    return message | ({"reasoning_content": reasoning} if reasoning else {})


def result(text, line):
    return {"role": "tool", "content": text, "tool_call_id": f"call_for_{line}", "name": "next_tram"}


ASK, AGAIN = user("Which way is the depot?"), user("And the harbour?")
CHATS = {
    "plain": [ASK, reply("Uphill.")],
    "turns": [ASK, reply("Uphill."), AGAIN, reply("Downhill.")],
    "reasoning": [ASK, reply("Uphill.", "Rails climb there."), AGAIN, reply("Downhill.", "Water lies low.")],
    "call": [ASK, reply("", lines=["Amber"]), result("In ten minutes", "Amber"), reply("Wait here.")],
    "reasoned call": [
        ASK,
        reply("", "Ask the timetable.", ["Amber"]),
        result("In ten minutes", "Amber"),
        reply("Wait here.", "That is soon."),
    ],
    "text and call": [ASK, reply("One moment.", lines=["Amber"]), result("At noon", "Amber"), reply("Walk.")],
    "two calls": [
        ASK,
        reply("", lines=["Amber", "Violet"]),
        result("In ten minutes", "Amber"),
        result("At noon", "Violet"),
        reply("Wait here."),
    ],
}


def written_as(messages, form):
    """Gives each reply's reasoning under another key, or inline."""
    written = [{key: value for key, value in turn.items() if key != "reasoning_content"} for turn in messages]
    for turn, new in zip(messages, written, strict=True):
        if reasoning := turn.get("reasoning_content"):
            new |= (
                {"content": f"<think>{reasoning}</think>{turn['content']}"}
                if form == "inline"
                else {form: reasoning}
            )
    return written


def encoder_for(tokenizer, task="sft", **data):
    """Returns a function from a row to what is kept of it, or to why it is dropped."""
    encoder = Encoder(
        tokenizer,
        Data(train="rows", max_length=10**6, **{"bad_rows": "skip"} | data),
        None,
        TASKS[task].dataset_type,
    )
    columns = Columns(chosen="chosen", rejected="rejected") if task == "dpo" else Columns(messages="messages")
    source = Source("rows", columns.model_copy(update={"tools": "tools"}), (), False)
    return lambda **row: encoder.encode(source, Record("line 1", json.dumps(row)))


def tools_of(messages):
    return TOOLS if any("tool_calls" in turn for turn in messages) else None


def trained_spans(tokenizer, sequences):
    """Lists each run of trained tokens as text, after all the text before it."""
    spans = []
    for sequence in sequences:
        ids, start = sequence.ids.tolist(), 0
        for is_trained, run in groupby(sequence.weights.tolist(), bool):
            end = start + len(list(run))
            if is_trained:
                spans.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])))
            start = end
    return spans


def renderings(tokenizer, messages, tools, as_prompt):
    """Yields the template's text for each form in which a client might send the messages."""
    has_reasoning = any("reasoning_content" in turn for turn in messages)
    forms = ("reasoning_content", "thinking", "inline") if has_reasoning else ("",)
    of_calls = (False, True) if tools_of(messages) else (False,)
    for as_parts, as_none, as_json, form in product((False, True), of_calls, of_calls, forms):
        sent = json.loads(json.dumps(written_as(messages, form)))
        for turn in sent:
            for call in turn.get("tool_calls", ()) if as_json else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if as_none:
                turn["content"] = turn["content"] or None
            if as_parts and turn["role"] != "tool" and "tool_calls" not in turn:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        options = tokenizer.init_kwargs.get("chat_template_kwargs", {})
        with suppress(TemplateError, TypeError):
            yield tokenizer.apply_chat_template(
                sent, tools=tools, tokenize=False, add_generation_prompt=as_prompt, **options
            )


def check_rules(tokenizer, stops, messages, tools, sequences, first=0):
    """Asserts the rules for each reply from the `first` message on. Returns what is trained of each."""
    replies = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    spans = trained_spans(tokenizer, sequences)
    assert len(spans) == len(replies), spans
    for index, (prefix, trained) in zip(replies, spans, strict=True):
        assert prefix in renderings(tokenizer, messages[:index], tools, True), "not the prompt of inference"
        turn = prefix.rpartition(messages[index - 1]["content"])[2] + trained
        _check_nothing_is_lost(messages[index], trained)
        _check_one_thought(messages[index], turn)
        _check_the_ending(tokenizer, stops, messages[: index + 1], tools, trained)
    return [trained for _, trained in spans]


def _texts_of(message):
    lines = [call["function"]["arguments"]["line"] for call in message.get("tool_calls", ())]
    return [text for text in (message.get("reasoning_content"), message["content"], *lines) if text]


def _check_nothing_is_lost(message, trained):
    assert all(trained.count(text) == 1 for text in _texts_of(message)), (
        f"text is lost or doubled: {trained!r}"
    )
    assert trained.count("next_tram") >= len(message.get("tool_calls", ())), f"a name is lost: {trained!r}"


def _check_one_thought(message, turn):
    tags = _THOUGHT_TAGS.findall(turn)
    assert [tag in _CLOSERS for tag in tags] in ([], [True], [False, True]), (
        f"not one closed thought: {turn!r}"
    )
    if tags:
        reasoning, (thought, _, answer) = message.get("reasoning_content"), turn.partition(tags[-1])
        assert not reasoning or reasoning in thought.partition(tags[0])[2], f"outside the thought: {turn!r}"
        assert all(text in answer for text in _texts_of(message) if text != reasoning), turn


def _check_the_ending(tokenizer, stops, messages, tools, trained):
    """From its last text through its only stop token, a reply is as the template writes it in a chat."""
    found = list(re.finditer("|".join(map(re.escape, stops)), trained))
    assert [stop.end() for stop in found] == [len(trained)], f"does not end at its first stop: {trained!r}"
    ending = trained[max(map(trained.index, _texts_of(messages[-1]))) :]
    calls = messages[-1].get("tool_calls", ())
    # Some templates close calls only if there are two.
    doubled = [*messages[:-1], messages[-1] | {"tool_calls": [*calls, *calls]}]
    following = [result("More", call["function"]["arguments"]["line"]) for call in calls] or [user("More")]
    chats = (
        text
        for chat in (messages, messages + following, doubled)
        for text in renderings(tokenizer, chat, tools, False)
    )
    assert any(ending in text for text in chats), f"the template never writes {ending!r}"
