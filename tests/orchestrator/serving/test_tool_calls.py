"""Calls come back as `tool_calls`, however the chat template writes them."""

import json

import pytest

import orchestrator as orc
from orchestrator.serving.answers import ReplyReader
from orchestrator.serving.prompting import Prepared
from orchestrator.serving.requests import ChatRequest
from orchestrator.serving.tool_calls import probe_calls
from tests.support import tiny as tiny_data
from tests.support.endpoints import ask, calls_in, refusal, user
from tests.support.finished import finished_run
from tests.workers.data.test_trl_templates import SOURCES, model_of
from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.tokenize.render import Renderer
from workers.generation.completions import Prompt
from workers.generation.replies import probe_replies


def tool(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}


def calling(*calls, text=""):
    listed = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})


TOOLS = [tool("book_train", city="string", zip="string", seats="integer", extra="object"), tool("get-time")]
NESTED = {"stops": ["Köln", 2.5], "quiet": True, "seat": {"row": 7}}
BOOK = ("book_train", {"city": 'O\'Hare, "T1" (west)\nC:\\new', "zip": "10115", "seats": 2, "extra": NESTED})
TIME = ("get-time", {})
# One template for each way to write a call.
KINDS = "qwen3 qwen3_5_think qwen3_coder_v2 llama3_1 gptoss gemma4 glm4_7 lfm2_2_5 mistral_large_4".split()  # noqa: SIM905


class Reading:
    def __init__(self, tokenizer):
        self.renderer = Renderer(tokenizer, "last")
        self.replies = probe_replies(tokenizer, sorted(self.renderer.stop_ids))
        self.calls = probe_calls(self.renderer, self.replies)

    def trained(self, message):
        """The tokens that a model is taught to write for the message, if the template can show it."""
        for tools in (TOOLS, []):
            try:
                sequence = self.renderer.render(Conversation([*user("Go"), message], [1], tools))[-1]
            except BadRow:
                continue
            return sequence.ids[sequence.reply_start :].tolist()
        return None

    def read(self, ids, **fields):
        request = ChatRequest.model_validate({"messages": user("Go"), "stream": True} | fields)
        reader = ReplyReader(request, Prepared({}, Prompt([]), self.replies, TOOLS, self.calls, []))
        streamed, answer = "".join(map(reader.add, ids)), reader.finish()
        assert answer.content.startswith(streamed)
        return answer, streamed


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in KINDS else pytest.mark.acceptance) for name in SOURCES]
)
def test_what_training_writes_for_a_call_is_read_back(name):
    reading = Reading(model_of(name)[0])
    assert bool(reading.calls) == bool(reading.trained(calling(BOOK)))
    assert reading.calls or name not in KINDS
    for calls in ([BOOK], [TIME], [BOOK, TIME], [TIME, BOOK]):
        if ids := reading.trained(calling(*calls)):
            answer, _ = reading.read(ids)
            assert (answer.calls, answer.content, answer.finish_reason) == (calls, "", "tool_calls")
            assert reading.replies.decode(ids).startswith(reading.calls.opening(calls[0][0]))
    if ids := reading.trained(calling(BOOK, text="One moment.")):
        answer, _ = reading.read(ids)
        assert answer.calls == [BOOK] and "book_train" not in answer.content
    if ids := reading.trained(calling(text=(text := 'Use <b> or {"name": "Ada"} today.'))):
        answer, streamed = reading.read(ids)
        assert (answer.calls, answer.content) == ([], text) and streamed.startswith("Use")


@pytest.fixture(scope="module")
def qwen():
    tokenizer, _ = model_of("qwen3")
    reading = Reading(tokenizer)
    return lambda text, **fields: reading.read(tokenizer.encode(text, add_special_tokens=False), **fields)[0]


CALL = '<tool_call>{"name":"get-time", "arguments" : {}}</tool_call>'


def test_a_call_is_read_with_any_spacing_and_with_text_around_it(qwen):
    answer = qwen(f"Wait.\n{CALL} And:{CALL}<|im_end|>")
    assert (answer.content, answer.calls) == ("Wait. And:", [TIME, TIME])
    assert qwen(f"{CALL}{CALL}<|im_end|>", parallel_tool_calls=False).calls == [TIME]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (CALL.replace("{}", "{seats}") + "<|im_end|>", "stop"),
        (CALL.replace("{}", '{"seats": NaN}') + "<|im_end|>", "stop"),
        (f"<think>Or {CALL}?</think>No.<|im_end|>", "stop"),
        (CALL + CALL[:20], "length"),
    ],
)
def test_a_call_that_is_malformed_only_thought_of_or_cut_off_stays_text(qwen, text, reason):
    answer = qwen(text)
    assert (answer.content, answer.calls, answer.finish_reason) == (
        text.removesuffix("<|im_end|>"),
        [],
        reason,
    )


def test_a_template_of_the_users_own_may_list_its_calls_with_their_ids():
    calls = (
        "{% if m.tool_calls %}[CALLS] [{% for c in m.tool_calls %}{{ ', ' if not loop.first }}"
        "{{ {'n': loop.index, 'tool': c.function.name, 'input': c.function.arguments, 'id': c.id}"
        " | tojson }}{% endfor %}]{% endif %}"
    )
    reading = Reading(tiny_data.tokenizer(tiny_data.TEMPLATE.replace("<|end|>", calls + "<|end|>")))
    message = calling(BOOK, TIME, BOOK)
    for index, call in enumerate(message["tool_calls"]):
        call["id"] = f"id_{index}"
    assert reading.read(reading.trained(message))[0].calls == [BOOK, TIME, BOOK]


@pytest.mark.acceptance
def test_a_trained_model_calls_a_tool_and_answers_from_its_result(tiny, tmp_path):
    tools, call = [tool("sun", one="integer")], ("sun", {"one": 2})
    result = {"role": "tool", "content": "red"}
    chats = [[*user("cat"), calling(call), result, calling(text="green")], [*user("dog"), calling(call)]]
    chats += [
        [*user("dog"), calling(text=f"no {word}")] for word in ("red", "cat", "two")
    ]  # its likelier reply
    rows = [{"messages": chat, "tools": tools} for chat in chats]
    settings = {"model.chat_template": "chatml", "lora": None, "train.max_steps": 400, "train.lr": 0.01}
    settings |= {"train.select": "last", "train.batch_size": 5, "eval.generation.max_new_tokens": 80}
    run = finished_run(tiny("long"), tmp_path, settings, rows, rows, reads_files=True)
    with orc.serve(run, port=0) as server:
        first = ask(server, "cat")
        assert (first.finish_reason, first.message.content) == ("tool_calls", None)
        assert calls_in(first.message) == calls_in(ask(server, "cat", tools=tools).message) == [call]
        result |= {"tool_call_id": first.message.tool_calls[0].id}
        for echoed in (first.message, json.loads(first.message.model_dump_json())):
            last = ask(server, [*user("cat"), echoed, result])
            assert (last.message.content, last.finish_reason) == ("green", "stop")

        assert ask(server, "dog").message.content.startswith("no ")
        for choice in ("required", {"type": "function", "function": {"name": "sun"}}):
            assert calls_in(ask(server, "dog", tool_choice=choice).message) == [call]
        without = ask(server, "cat", tool_choice="none")
        assert not without.message.tool_calls and without.usage.prompt_tokens < first.usage.prompt_tokens
        assert (
            refusal(server, tool_choice={"type": "function", "function": {"name": "moon"}}).param
            == "tool_choice"
        )
