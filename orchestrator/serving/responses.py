"""Writes an answer as OpenAI's API does, whole or in chunks."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from orchestrator.serving.answers import Answer

Json = dict[str, Any]


@dataclass(frozen=True)
class ResponseWriter:
    model: str
    is_chat: bool  # or else a legacy completion
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if answer.calls:
            message |= {"content": answer.content or None, "tool_calls": _calls(answer)}
        body = {"message": message} if self.is_chat else {"text": answer.content}
        return self._envelope("chat.completion", [_choice(body, answer)]) | {"usage": _usage(answer)}

    def first_chunk(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def text_chunk(self, text: str) -> Json:
        return self._chunk({"content": text})

    def last_chunks(self, answer: Answer, include_usage: bool) -> list[Json]:
        calls = [{"index": index} | call for index, call in enumerate(_calls(answer))]
        chunks = [*(self._chunk({"tool_calls": [call]}) for call in calls), self._chunk({}, answer)]
        if include_usage:
            chunks.append(self._envelope("chat.completion.chunk", []) | {"usage": _usage(answer)})
        return chunks

    def _chunk(self, delta: Json, answer: Answer | None = None) -> Json:
        body = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
        return self._envelope("chat.completion.chunk", [_choice(body, answer)])

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        prefix, kind = ("chatcmpl", chat_kind) if self.is_chat else ("cmpl", "text_completion")
        head = {"id": f"{prefix}-{self.key}", "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}


def _choice(body: Json, answer: Answer | None) -> Json:
    ending = {"finish_reason": answer.finish_reason} | answer.scores if answer else {"finish_reason": None}
    return {"index": 0} | body | {"logprobs": None} | ending


def _calls(answer: Answer) -> list[Json]:
    return [
        {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for name, arguments in answer.calls
    ]


def _usage(answer: Answer) -> Json:
    prompt, completion = answer.prompt_tokens, answer.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
