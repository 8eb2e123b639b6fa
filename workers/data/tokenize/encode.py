"""Encodes each record as an example, a counted drop, or an error."""

import copy
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from workers.data.example import BadRow, Example, TokenSequence, truncate
from workers.data.formats.column_names import PAIR_NAMES, usual_image_column
from workers.data.formats.columns import used_columns
from workers.data.formats.conversations import Conversation, Row
from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.data.formats.image_cells import SLOT
from workers.data.images.decode import ImageRef, Unreachable
from workers.data.images.processor import ImageProcessor
from workers.data.readers import Record
from workers.data.sources import Source
from workers.data.tokenize.render import Renderer
from workers.errors import InputError
from workers.sections import Data
from workers.storage import hashed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT = "the model's context"
_TARGET_ROLES = ("completion", *PAIR_NAMES)


@dataclass(frozen=True)
class Kept:
    example: Example
    group: int  # a seeded hash of the prompt or its first image, which decides what is held out
    truncated: bool
    content: Conversation | str
    length: int  # of its longest sequence, before any truncation


@dataclass(frozen=True)
class Dropped:
    reason: str
    detail: str  # place and cause
    length: int = 0  # of its longest sequence, if it got that far


class Encoder:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        data: Data,
        context: int | None,
        dataset_type: DatasetType = SUPERVISED,
        image_processor: ImageProcessor | None = None,
        model_supports_images: bool = False,
    ) -> None:
        """`model_supports_images` is for a job of text alone, on a model that could take images."""
        self._tokenizer = tokenizer
        self._data = data
        self._dataset_type = dataset_type
        self._model_supports_images = model_supports_images
        self._renderer = Renderer(tokenizer, data.train_on, image_processor)
        self.image_processor = image_processor
        reserved = 1 if dataset_type.is_prompt_only else 0  # for the completion
        self.limit = min(data.max_length, context - reserved) if context else data.max_length
        self.block_length = self.limit if dataset_type.joins_documents else None

    def lenient(self) -> "Encoder":
        """Returns a copy that drops the rows at which this one would raise."""
        overlong = "drop" if self._data.overlong == "error" else self._data.overlong
        lenient = copy.copy(self)
        lenient._data = self._data.model_copy(update={"bad_rows": "skip", "overlong": overlong})
        return lenient

    def encode(self, source: Source, record: Record) -> Kept | Dropped:
        place = f"{source.path} {record.place}"
        try:
            row = record.parse()
            source = source.for_row(row)
            self._check_no_late_image(row, source)
            content, sequences, reply = self._render(row, source)
        except Unreachable as outage:
            raise outage.at(place) from None
        except BadRow as bad:
            if self._data.bad_rows == "error":
                raise InputError(f"{place}: {bad.cause}. {bad.fix}, or set data.bad_rows: skip.") from None
            return Dropped(bad.reason, f"{place}: {bad.cause}")

        longest = max(len(sequence) for sequence in sequences)
        if is_long := longest > self.limit and not self.block_length:
            limit = "data.max_length" if self.limit == self._data.max_length else _CONTEXT
            cause = f"{place}: {longest} tokens, but {limit} is {self.limit}"
            if self._data.overlong == "error":
                raise InputError(f"{cause}. Shorten the row, or set data.overlong: drop or truncate.")
            if self._data.overlong == "drop":
                return Dropped("overlong", cause, longest)
            if sequences[-1].images:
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
        )
        opening = [content] if isinstance(content, str) else content.opening
        group = hashed(self._data.seed, [image.name for image in sequences[-1].images[:1]] or opening)
        return Kept(example, group, is_long, content, longest)

    def _render(self, row: Row, source: Source) -> tuple[Conversation | str, list[TokenSequence], str]:
        """Returns the row's first conversation or its text, all its sequences, and its reference reply."""
        contents = self._dataset_type.read_row(row, source.columns, source.formats, self._data.system)
        first = contents[0]
        self._check_weights(first)
        rendered = [self._renderer.render(_with_folder(content, source)) for content in contents]
        sequences = self._dataset_type.finish_sequences([sequence for part in rendered for sequence in part])
        if isinstance(first, str) or not first.has_reference:
            return first, sequences, ""
        return first, sequences, self._reply(first, rendered[0][-1])

    def _check_no_late_image(self, row: Row, source: Source) -> None:
        """Refuses an image column that the first rows lack, since no note has said that it is left out."""
        if not self._model_supports_images or source.config.columns or source.is_plain_text:
            return
        name = usual_image_column(row)
        if name and name not in (*source.unused, *used_columns(source.columns, source.formats)):
            raise BadRow("image", "the row has an image, and the first rows have none", "Set vision: {}")

    def _check_weights(self, content: Conversation | str) -> None:
        if self._data.train_on == "all" and isinstance(content, Conversation) and content.is_weighted:
            cause = 'a reply has the "weight" 0, but data.train_on: all trains every token'
            raise BadRow("unsupported", cause, "Remove one of them")

    def _reply(self, content: Conversation, last: TokenSequence) -> str:
        """Returns the last reply. A tool call is as the template writes it, which is how a model answers."""
        if "tool_calls" in content.messages[-1]:
            return str(self._tokenizer.decode(last.ids[last.reply_start : -1].tolist()))
        return str(content.messages[-1]["content"])

    def _truncate(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        """Returns what is left to train. A pair needs both sequences, and a difference between them."""
        left = truncate(sequences, self.limit)
        try:
            return self._dataset_type.finish_sequences(left) if left else []
        except BadRow:
            return []


def _with_folder(content: Conversation | str, source: Source) -> Conversation | str:
    if isinstance(content, Conversation) and content.images:
        return replace(content, folder=source.folder)
    return content


def labelled_prompt(content: Conversation) -> str:
    """Returns the prompt with its images by name, so that one question about two images is two prompts."""
    prompt = content.prompt
    for written in content.images[len(content.images) - prompt.count(SLOT) :]:
        prompt = prompt.replace(SLOT, f"[image {ImageRef(written).label}] ", 1)
    return prompt


def all_dropped_error(key: str, first: Dropped) -> InputError:
    room = "Use a model with a longer context" if _CONTEXT in first.detail else "Raise data.max_length"
    fix = f"{room}, or shorten the rows" if first.reason == "overlong" else "Correct the rows"
    return InputError(f"{key}: every row was dropped. The first is {first.detail}. {fix}.")
