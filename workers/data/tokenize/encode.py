"""Encodes each record as an example, a counted drop, or an error."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING

from workers.data.example import BadRow, Example, TokenSequence, truncate
from workers.data.formats.column_names import PAIR_NAMES
from workers.data.formats.conversations import MARKED_BAD, Conversation, Row
from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.data.formats.image_cells import SLOT
from workers.data.formats.left_out import refuse_left_out
from workers.data.formats.turns import REASONING
from workers.data.images.decode import ImageRef, Unreachable
from workers.data.images.processor import ImageProcessor
from workers.data.readers import Record
from workers.data.readers.record import REPEATED_HEADER
from workers.data.sources import Source
from workers.data.tokenize.chat_template import REPLY
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.turn_markers import TurnMarkers, strings_in
from workers.errors import InputError
from workers.sections import Data
from workers.storage import hashed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT = "the model's context"
_TARGET_ROLES = ("completion", *PAIR_NAMES)
# A row with more characters is tokenized only as far as the limit, since each costs about 300 bytes.
_HUGE = 2**18


@dataclass(frozen=True)
class Kept:
    example: Example
    group: int  # a seeded hash of the prompt or its first image, which decides what is held out
    truncated: bool
    content: Conversation | str
    length: int  # of its longest sequence, before any truncation; estimated for a huge row
    is_answerable: bool


@dataclass(frozen=True)
class Dropped:
    reason: str
    detail: str  # place and cause
    length: int = 0  # of its longest sequence, if it got that far


@dataclass
class Encoder:
    tokenizer: "PreTrainedTokenizerBase"
    data: Data
    context: int | None  # the model's context length
    dataset_type: DatasetType = SUPERVISED
    image_processor: ImageProcessor | None = None

    def __post_init__(self) -> None:
        self._renderer = Renderer(self.tokenizer, self.data.train_on, self.image_processor)
        reserved = 1 if self.dataset_type.is_prompt_only else 0  # for the completion
        self.limit = min(self.data.max_length, self.context - reserved if self.context else sys.maxsize)
        self.block_length = self.limit if self.dataset_type.joins_documents else None

    def lenient(self) -> "Encoder":
        """Returns a copy that drops the rows at which this one would raise."""
        overlong = "drop" if self.data.overlong == "error" else self.data.overlong
        return replace(self, data=self.data.model_copy(update={"bad_rows": "skip", "overlong": overlong}))

    def encode(self, source: Source, record: Record) -> Kept | Dropped:
        place = f"{source.path} {record.place}"
        try:
            row = record.parse()
            source = source.for_row(row)
            refuse_left_out(place, row, source.columns, source.formats, source.config)
            contents = self._read(row, source)
            content, characters = contents[0], max(sum(map(len, strings_in(part))) for part in contents)
            is_huge = characters > _HUGE and not self.block_length
            sequences, reply = self._render(contents, source, self.limit if is_huge else None)
        except Unreachable as outage:
            raise InputError(f"{place}: {outage}") from None
        except BadRow as bad:
            if self.data.bad_rows == "error" and bad.reason not in (REPEATED_HEADER, MARKED_BAD):
                raise InputError(f"{place}: {bad.cause}. {bad.fix}, or set data.bad_rows: skip.") from None
            return Dropped(bad.reason, f"{place}: {bad.cause}")

        longest = max(len(sequence) for sequence in sequences)
        if is_long := longest > self.limit and not self.block_length:
            limit = "data.max_length" if self.limit == self.data.max_length else _CONTEXT
            longest = self._estimate_length(sequences, characters) if is_huge else longest
            cause = f"{place}: {'about ' if is_huge else ''}{longest} tokens, but {limit} is {self.limit}"
            if self.data.overlong == "error":
                raise InputError(f"{cause}. Shorten the row, or set data.overlong: drop or truncate.")
            if self.data.overlong != "truncate":
                return Dropped("overlong", cause, longest)
            if isinstance(content, Conversation) and content.images:
                return Dropped("overlong", f"{cause}, and a row with an image is never cut", longest)
            if not (sequences := self._truncate(sequences)):
                return Dropped("overlong", f"{cause}, and truncating leaves nothing to train", longest)

        inputs = {name for role, name in source.columns.named.items() if role not in _TARGET_ROLES}
        example = Example(
            tuple(sequences),
            prompt="" if isinstance(content, str) else labelled_prompt(content),
            reply=reply,
            columns={name: cell for name, cell in row.items() if name not in inputs},
            origin=f"{PurePath(source.path).name} {record.place}".encode(errors="replace").decode(),
            earlier_messages="" if isinstance(content, str) else _earlier_messages(content, self.data.system),
        )
        opening = [content] if isinstance(content, str) else content.opening
        group = hashed(self.data.seed, [image.name for image in sequences[-1].images[:1]] or opening)
        return Kept(example, group, is_long, content, longest, is_answerable(example, self.dataset_type))

    @cached_property
    def _markers(self) -> TurnMarkers:
        return TurnMarkers(self.tokenizer)

    def _read(self, row: Row, source: Source) -> Sequence[Conversation | str]:
        contents = self.dataset_type.read_row(row, source.columns, source.formats, self.data.system)
        first = contents[0]
        if self.data.train_on == "all" and isinstance(first, Conversation) and first.is_weighted:
            cause = 'a reply has the "weight" 0, but data.train_on: all trains every token'
            raise BadRow("unsupported", cause, "Remove one of them")
        for content in contents if self.data.special_tokens == "bad_row" else ():
            self._markers.check(content)
        return contents

    def _render(
        self, contents: Sequence[Conversation | str], source: Source, limit: int | None
    ) -> tuple[list[TokenSequence], str]:
        """Returns all the row's sequences, and its reference reply."""
        first, rendered = contents[0], []
        for content in contents:
            if isinstance(content, Conversation) and content.images:
                content = replace(content, folder=source.folder)
            if isinstance(content, Conversation) and self.dataset_type.is_prompt_only:
                content = _without_reference(content)
            rendered.append(self._renderer.render(content, limit))
        sequences = [sequence for part in rendered for sequence in part]
        try:
            sequences = self.dataset_type.finish_sequences(sequences)
        except BadRow:
            if not limit or max(map(len, sequences)) <= limit:  # else the cut may be the cause
                raise
        if isinstance(first, str) or not first.has_reference:
            return sequences, ""
        if "tool_calls" in first.messages[-1]:  # as the template writes them, which is how a model answers
            last = rendered[0][-1]
            return sequences, str(self.tokenizer.decode(last.ids[last.reply_start : -1].tolist()))
        return sequences, first.messages[-1]["content"]

    def _estimate_length(self, starts: list[TokenSequence], characters: int) -> int:
        """Assumes that a row's tokens are as long throughout as at its start."""
        ids = max(starts, key=len).ids.tolist()
        return max(len(ids), len(ids) * characters // len(self.tokenizer.decode(ids)))

    def _truncate(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        """Returns what is left to train. A pair needs both sequences, and a difference between them."""
        left = truncate(sequences, self.limit)
        try:
            return self.dataset_type.finish_sequences(left) if left else []
        except BadRow:
            return []


def _without_reference(chat: Conversation) -> Conversation:
    """A reference is not trained, so the template need not be able to show it, unless it is a call."""
    reference = {key: value for key, value in chat.messages[-1].items() if key != REASONING}
    return replace(chat, messages=[*chat.messages[:-1], reference if "tool_calls" in reference else REPLY])


def is_answerable(example: Example, dataset_type: DatasetType) -> bool:
    """Whether it has a whole prompt. Plain text has none, and a row cut before its last reply only part."""
    sequence = example.sequences[dataset_type.prompt_index]
    return dataset_type.is_prompt_only or 0 < sequence.reply_start < len(sequence)


def labelled_prompt(content: Conversation) -> str:
    """Returns the prompt with its images by name, so that one question about two images is two prompts."""
    return _labelled(content.prompt, content.images[len(content.images) - content.prompt.count(SLOT) :])


def _earlier_messages(content: Conversation, default_system: str | None) -> str:
    turns = [(message["role"], message["content"]) for message in content.messages]
    prompt_at = max(at for at, (role, _) in enumerate(turns) if role == "user")
    lines = [
        f"{role}: {text}" for role, text in turns[:prompt_at] if (role, text) != ("system", default_system)
    ]
    return _labelled("\n".join(lines), content.images)


def _labelled(text: str, images: list[str]) -> str:
    for written in images[: text.count(SLOT)]:
        text = text.replace(SLOT, f"[image {ImageRef(written).label}] ", 1)
    return text


def all_dropped_error(key: str, first: Dropped) -> InputError:
    room = "Use a model with a longer context" if _CONTEXT in first.detail else "Raise data.max_length"
    fix = f"{room}, or shorten the rows" if first.reason == "overlong" else "Correct the rows"
    return InputError(f"{key}: every row was dropped. The first is {first.detail}. {fix}.")
