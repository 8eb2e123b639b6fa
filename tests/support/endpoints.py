"""Asks a served model through OpenAI's own client."""

import json

import openai


def client_of(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def user(text):
    return [{"role": "user", "content": text}]


def ask(server, messages, key="none", **fields):
    """The first choice, once the same request, streamed, has been found to give the same."""
    messages = user(messages) if isinstance(messages, str) else messages
    fields = {"model": server.name, "messages": messages} | fields
    with client_of(server.url, key) as client:
        whole = client.chat.completions.create(**fields)
        *chunks, last = client.chat.completions.create(
            **fields, stream=True, stream_options={"include_usage": True}
        )
    (choice,), deltas = whole.choices, [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == (choice.message.content or "")
    assert calls_in(choice.message) == [call for delta in deltas for call in calls_in(delta)]
    *unfinished, finished = (chunk.choices[0] for chunk in chunks)
    assert not any(chunk.finish_reason for chunk in unfinished)
    assert (finished.finish_reason, finished.model_extra) == (choice.finish_reason, choice.model_extra)
    assert (last.usage, last.choices, last.model) == (whole.usage, [], whole.model)
    choice.usage = whole.usage
    return choice


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def refusal(server, status=400, route="/chat/completions", **fields):
    """The error that a request gets. Its fields go as they are, past the client's own types."""
    body = {"model": server.name} | ({"messages": user("cat")} if "chat" in route else {}) | fields
    with client_of(server.url) as client:
        try:
            client.post(route, body=body, cast_to=object)
        except openai.APIStatusError as error:
            assert error.status_code == status, error
            return error
    raise AssertionError(f"{fields} was answered")
