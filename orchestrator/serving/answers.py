"""Reads a reply's tokens as they come: its text, where a request's `stop` ends it, and its tool calls."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.serving.errors import ApiError
from orchestrator.serving.prompting import Prepared
from orchestrator.serving.requests import ChatRequest, NamedChoice, TextRequest
from orchestrator.serving.tool_calls import Call


@dataclass(frozen=True)
class Answer:
    content: str
    calls: list[Call]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    scores: dict[str, Any] = field(default_factory=dict)  # a classifier's


class ReplyReader:
    def __init__(self, request: ChatRequest | TextRequest, prepared: Prepared) -> None:
        self._request, self._prepared, self._ids = request, prepared, list(prepared.opening)
        self.sent = 0  # characters of the content
        self.has_stop_text = False

    def add(self, token: int) -> str:
        """Returns the text that is now sure to be content, whatever follows."""
        self._ids.append(token)
        replies, calls, stops = self._prepared.replies, self._prepared.calls, self._request.stops
        if not (self._request.stream or stops):
            return ""
        written = replies.decode(self._ids).rstrip("\ufffd")  # a character may be incomplete
        if replies.prefix.startswith(written):
            return ""
        text = _without_start_of(written.removeprefix(replies.prefix), [replies.suffix])
        self.has_stop_text = any(stop in text for stop in stops)
        text = _without_start_of(self._before_stop(text), stops)
        if calls:
            text = text[: calls.first_possible(text)].rstrip()
        piece = text[self.sent :]
        self.sent += len(piece)
        return piece

    def finish(self) -> Answer:
        prepared, replies = self._prepared, self._prepared.replies
        content = self._before_stop(whole := replies.text(self._ids))
        has_ended = content != whole or (bool(self._ids) and self._ids[-1] in replies.stop_ids)
        reason = "stop" if has_ended else "length"
        calls: list[Call] = []
        if prepared.calls and has_ended:
            after_reasoning = len(content) - len(replies.as_history(content))
            content, calls = prepared.calls.read(content, after_reasoning, prepared.tools)
            calls = self._as_chosen(calls)
        reason = "tool_calls" if calls else reason
        return Answer(content, calls, reason, len(prepared.prompt.ids), len(self._ids))

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._request.stops if stop in text), default=None)]

    def _as_chosen(self, calls: list[Call]) -> list[Call]:
        request = self._request
        assert isinstance(request, ChatRequest)
        if isinstance(choice := request.tool_choice, NamedChoice):
            calls = [call for call in calls if call.name == choice.function.name][:1]
        if self._prepared.opening and not calls:
            message = "tool_choice demands a call, and the model wrote none that can be read."
            raise ApiError(f"{message} Train it on more calls.", "tool_choice", status=422)
        return calls if request.parallel_tool_calls else calls[:1]


def _without_start_of(text: str, endings: list[str]) -> str:
    """Holds back the end of a text, where that is the start of one of these."""
    sizes = (
        size
        for ending in endings
        for size in range(min(len(ending), len(text)) + 1)
        if text.endswith(ending[:size])
    )
    return text[: len(text) - max(sizes, default=0)]
