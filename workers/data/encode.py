"""Decides the fate of each record: an example, a counted drop, or an error."""

from dataclasses import dataclass, replace
from typing import Any

from workers.data.example import BadRow, Example, TokenSequence
from workers.data.readers import Record
from workers.data.render import Renderer
from workers.data.shapes import Conversation, shape
from workers.data.sources import Source
from workers.errors import InputError
from workers.spec import Data
from workers.storage import digest

_CONTEXT = "the model's context"


@dataclass(frozen=True)
class Kept:
    example: Example
    group: int  # a seeded hash of the prompt, which decides what is held out
    truncated: bool
    content: Conversation | str
    length: int  # of its longest sequence, before any cut


@dataclass(frozen=True)
class Dropped:
    reason: str
    detail: str  # place and cause
    length: int = 0  # of its longest sequence, if it got that far


class Encoder:
    def __init__(self, tokenizer: Any, data: Data, context: int | None) -> None:
        self._tokenizer, self._renderer = tokenizer, Renderer(tokenizer, data.train_on)
        self._data = data
        self.limit = min(data.max_length, context or data.max_length)

    def encode(self, source: Source, record: Record) -> Kept | Dropped:
        place = f"{source.path} {record.place}"
        try:
            row = record.parse()
            content = shape(row, source.columns, source.formats, self._data.system)
            self._check_weights(content)
            sequences = self._renderer.render(content)
        except BadRow as bad:
            if self._data.bad_rows == "error":
                raise InputError(f"{place}: {bad.cause}. {bad.fix}, or set data.bad_rows: skip.") from None
            return Dropped(bad.reason, f"{place}: {bad.cause}")

        longest, last = max(len(sequence) for sequence in sequences), sequences[-1]
        if longest > self.limit:
            limit = "data.max_length" if self.limit == self._data.max_length else _CONTEXT
            cause = f"{place}: {longest} tokens, but {limit} is {self.limit}"
            if self._data.overlong == "error":
                raise InputError(f"{cause}. Shorten the row, or set data.overlong: drop or truncate.")
            sequences = [cut for sequence in sequences if (cut := self._cut(sequence)).weights.any()]
            if self._data.overlong == "drop":
                return Dropped("overlong", cause, longest)
            if not sequences:
                return Dropped("overlong", f"{cause}, and truncating leaves nothing to train", longest)

        shown = {name for role, name in source.columns.named.items() if role != "completion"}
        example = Example(tuple(sequences), columns={k: v for k, v in row.items() if k not in shown})
        if not isinstance(content, str):
            example = replace(example, prompt=content.prompt, reply=self._reply(content, last))
        opening = [content] if isinstance(content, str) else content.opening
        group = int(digest([self._data.seed, opening])[:15], 16)
        return Kept(example, group, longest > self.limit, content, longest)

    def _check_weights(self, content: Conversation | str) -> None:
        if self._data.train_on == "all" and isinstance(content, Conversation) and content.is_weighted:
            cause = 'a reply has the "weight" 0, but data.train_on: all trains every token'
            raise BadRow("unsupported", cause, "Remove one of them")

    def _reply(self, content: Conversation, last: TokenSequence) -> str:
        """A call to a tool is as the template writes it, since that is how the model answers."""
        if "tool_calls" in content.messages[-1]:
            return str(self._tokenizer.decode(last.ids[last.reply_start : -1].tolist()))
        return str(content.messages[-1]["content"])

    def _cut(self, sequence: TokenSequence) -> TokenSequence:
        return replace(sequence, ids=sequence.ids[: self.limit], weights=sequence.weights[: self.limit])


def nothing_left(key: str, first: Dropped) -> InputError:
    room = "Use a model with a longer context" if _CONTEXT in first.detail else "Raise data.max_length"
    fix = f"{room}, or shorten the rows" if first.reason == "overlong" else "Correct the rows"
    return InputError(f"{key}: every row was dropped. The first is {first.detail}. {fix}.")
