"""A chat gives the same messages and tokens in any provider's form, and no part of it is lost."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import chat_logs
from tests.support.chat_logs import WRITERS, Call, Chat, Reply, random_chat
from tests.support.previews import answers, chat, refusal, texts
from tests.support.tiny import TEMPLATE, write_jsonl
from workers.data.example import BadRow
from workers.data.formats.conversations import read_row
from workers.data.formats.image_cells import HAS_PART, SLOT
from workers.data.sources import find_sources
from workers.sections import Columns, Data

SHOWS_ALL = "{{ tools | tojson if tools }}" + TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.name }}{{ m.reasoning_content }}|{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}",
)
CHATS = [random_chat(random.Random(seed)) for seed in range(200)]
QUESTION, REPLY = chat("q", "a")["messages"]


@pytest.fixture
def tiny(tiny):
    """With room for the descriptions of tools."""
    return lambda: tiny("mamba")


def read_file(path):
    (source,) = find_sources(Data(train=str(path)))
    return [read_row(record.parse(), source.columns, source.formats, None) for record in source.records()]


def read(*messages, **columns):
    roles = Columns(messages="messages", system="system", tools="tools")
    return read_row({"messages": list(messages), **columns}, roles, {}, None)


def without_ids(conversation):
    """Gemini and ShareGPT link a result to its call without one."""
    for message in conversation.messages:
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            call.pop("id", None)
    return conversation


def expected_messages(chat):
    messages = [{"role": "system", "content": chat.system}] if chat.system else []
    for turn in chat.turns:
        if isinstance(turn, str):
            messages.append({"role": "user", "content": turn})
            continue
        calls = [
            {"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in turn.calls
        ]
        extras = chat_logs.filled(tool_calls=calls, reasoning_content=turn.reasoning)
        messages.append({"role": "assistant", "content": turn.text} | extras)
        messages += [{"role": "tool", "content": call.result_text, "name": call.name} for call in turn.calls]
    return messages


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_any_chat_is_read_back_whole(tmp_path, write):
    found = read_file(write_jsonl(tmp_path / "log.jsonl", [write(chat) for chat in CHATS]))
    for seed, (written, conversation) in enumerate(zip(CHATS, found, strict=True)):
        assert without_ids(conversation).messages == expected_messages(written), seed
        assert [tool["function"] for tool in conversation.tools] == written.tools, seed
        assert len(conversation.replies) == sum(isinstance(turn, Reply) for turn in written.turns), seed


def test_any_chat_has_the_token_ids_of_its_openai_form(show):
    chats = CHATS[:12]
    expected, *others = (show([write(chat) for chat in chats], template=SHOWS_ALL) for write in WRITERS)
    assert others == [expected] * len(others)
    replies = [turn for chat in chats for turn in chat.turns if isinstance(turn, Reply)]
    assert any(reply.results != reply.calls for reply in replies) and any(
        reply.reasoning for reply in replies
    )
    for reply, trained in zip(replies, answers(expected), strict=True):
        assert trained.startswith(f"{reply.reasoning}|{reply.text}")


def _objects(value):
    """Yields the objects of a log that are its provider's, and not a tool's arguments or result."""
    if isinstance(value, dict):
        yield value
        own = {key: item for key, item in value.items() if key not in _NOT_THE_CHAT}
        value = [item for key, item in own.items() if not (key == "content" and isinstance(item, dict))]
    for item in value if isinstance(value, list) else ():
        yield from _objects(item)


_NOT_THE_CHAT = ("input", "args", "response", "json", "cache_control", "cachePoint", "response_metadata")
_NOT_THE_CHAT += ("additional_kwargs",)  # LangChain's copy of the calls


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_a_field_added_anywhere_in_a_chat_is_kept_or_refused(write):
    for seed, written in enumerate(CHATS[:60]):
        row = write(written)
        messages = json.loads(json.dumps(row.get("messages") or row.get("contents") or row["conversations"]))
        target = random.Random(seed).choice(list(_objects(messages)))
        target["aside"] = "planted"
        try:
            found = read(*messages)
        except BadRow as bad:
            assert "aside" in bad.cause, seed
        else:  # as a message's own key, which the template must then show
            assert "planted" in json.dumps(found.messages), (seed, target)


@pytest.mark.parametrize("write", [chat_logs.gemini, chat_logs.bedrock], ids=lambda write: write.__name__)
def test_parquet_gives_no_call_the_arguments_of_another(tmp_path, write):
    calls = [Call("1", "tide", {"port": "Oban"}, "noon"), Call("2", "fare", {"zone": 2}, "free")]
    rows = [write(Chat("s", [], ["q", Reply("", "", [call], [call]), Reply("a")])) for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")
    assert read_file(tmp_path / "log.parquet") == read_file(write_jsonl(tmp_path / "log.jsonl", rows))


TEXT = [{"type": "text", "text": "a"}]
BEDROCK = {"system": [{"text": "s"}], "messages": [{"role": "user", "content": [{"text": "q"}]}]}
EXCHANGES = {
    "OpenAI": (chat("q", system="s") | {"model": "m"}, {"choices": [{"index": 0, "message": REPLY}]}),
    "Responses": (
        {"model": "m", "instructions": "s", "input": "q"},
        {"object": "response", "output": [{"type": "reasoning", "summary": []}, REPLY | {"type": "message"}]},
    ),
    "Anthropic": (
        chat("q") | {"system": "s"},
        {"id": "msg_1", "type": "message", "role": "assistant", "content": TEXT, "stop_reason": "end_turn"},
    ),
    "Anthropic's content alone": (chat("q", system="s"), TEXT),
    "Gemini": (
        {"system_instruction": {"parts": {"text": "s"}}, "contents": [{"parts": [{"text": "q"}]}]},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "a"}]}, "finishReason": "STOP"}]},
    ),
    "Bedrock": (
        {"inputBodyJson": BEDROCK, "inputTokenCount": 3},
        {"outputBodyJson": {"output": {"message": REPLY}, "stopReason": "end_turn", "usage": {"total": 4}}},
    ),
}


@pytest.mark.parametrize("as_cell", [lambda value: value, json.dumps], ids=["objects", "text"])
@pytest.mark.parametrize("provider", EXCHANGES)
def test_a_logged_request_and_response_are_their_chat(tmp_path, provider, as_cell):
    request, response = map(as_cell, EXCHANGES[provider])
    (found,) = read_file(write_jsonl(tmp_path / "log.jsonl", [{"input": request, "output": response}]))
    assert (found.messages, found.replies) == (chat("q", "a", system="s")["messages"], [2])


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "a"}],
        [{"type": "text", "text": {"value": "a", "annotations": []}}],
        [{"type": "text", "content": "a", "image": None}],
        [{"type": "refusal", "refusal": "a"}],
        {"type": "text", "text": "a"},
        {"content_type": "text", "parts": ["a"]},
        ["a"],
    ],
)
def test_text_is_read_under_any_of_its_names(content):
    found = read(*({"role": role, "content": content} for role in ("system", "user", "assistant")))
    assert found.messages == chat("a", "a", system="a")["messages"]
    assert read(QUESTION, REPLY, system=content).messages[0]["content"] == "a"


def test_objects_that_are_no_parts_stay_json(show):
    entities, settings = [{"type": "place", "text": "Oban"}], {"units": "metric"}
    row = {"system": settings, "prompt": "q", "completion": entities}
    assert show([row]) == show([chat("q", json.dumps(entities), system=json.dumps(settings))])


def test_a_refusal_is_the_reply_and_a_speakers_name_changes_nothing(show):
    messages = [QUESTION | {"name": "ana"}, {"role": "assistant", "content": None, "refusal": "a"}]
    assert show([{"messages": messages}]) == show([chat("q", "a")])


def replying(**fields):
    return [QUESTION, {"role": "assistant"} | fields]


def asking(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "q"}]}, REPLY]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (replying(tool_calls=[{"name": "f", "kwargs": {"a": 1}}]), 'a call in message 2 has "kwargs"'),
        (replying(tool_calls=[{"name": "f", "args": {"a": 1}, "input": {"a": 2}}]), 'has "input"'),
        (replying(content=[{"type": "redacted_thinking", "data": "Em"}, *TEXT]), '"redacted_thinking"'),
        (replying(content=[{"reasoningContent": {"redactedContent": "Em"}}, *TEXT]), '"redactedContent"'),
        (replying(parts=[{"executableCode": {"code": "1"}}]), 'type "executableCode"'),
        (replying(content="a", stop_reason="max_tokens"), 'was cut off ("max_tokens")'),
        ([QUESTION, {"type": "web_search_call", "id": "ws"}, REPLY], 'of type "web_search_call"'),
        ([QUESTION, {"index": 1, "finish_reason": "stop", "message": REPLY}], "one of several choices"),
        ([{"role": "system", "content": [{"type": "text", "body": "s"}]}, QUESTION, REPLY], 'has "body"'),
        (asking({"type": "input_audio", "input_audio": {"data": "UklG"}}), 'type "input_audio"'),
        (asking({"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}}), 'type "video/mp4"'),
        (asking({"document": {"format": "pdf", "source": {"bytes": "JVBE"}}}), 'type "document"'),
        (asking({"type": "image", "source": {"type": "file", "file_id": "f"}}), 'has "source"'),
        (asking({"type": "tool_result", "content": [{"type": "image", "url": "a.png"}]}), 'type "image"'),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_name(messages, cause):
    with pytest.raises(BadRow) as refused:
        read(*messages)
    assert cause in refused.value.cause


@pytest.mark.parametrize(
    "tool", [{"googleSearch": {}}, {"type": "web_search_20250305", "name": "web_search"}]
)
def test_a_tool_that_only_its_provider_can_describe_is_refused(tool):
    with pytest.raises(BadRow):
        read(QUESTION, REPLY, tools=[tool])


def test_a_failed_result_is_not_shown_as_a_success(invoke, show):
    call = Call("1", "tide", {}, "closed")
    row = chat_logs.anthropic(Chat("", [], ["q", Reply("", "", [call], [call]), Reply("a")]))
    row["messages"][2]["content"][0]["is_error"] = True
    assert 'has "is_error", which the chat template leaves out' in refusal(invoke([row], template=SHOWS_ALL))
    (text,) = texts(show([row], template=SHOWS_ALL.replace("{{ m.name }}", "{{ m.is_error }}")))
    assert "true|closed" in text


@pytest.mark.parametrize(
    "part",
    [
        {"fileData": {"mimeType": "image/png", "fileUri": "a.png"}},
        {"inline_data": {"mime_type": "image/png", "data": "a.png"}},
        {"image": {"format": "png", "source": {"s3Location": {"uri": "a.png"}}}},
    ],
)
def test_geminis_and_bedrocks_images_are_found(part):
    found = read(*asking(part))
    assert (found.images, found.prompt) == (["a.png"], f"{SLOT}q") and HAS_PART.search(json.dumps(part))
