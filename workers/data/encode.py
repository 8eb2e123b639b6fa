"""Decides the fate of each record: an example, a counted drop, or an error."""

from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from workers.data.columns import used_columns, usual_image_column
from workers.data.example import BadRow, Example, TokenSequence
from workers.data.image_cells import SLOT
from workers.data.images import ImageRef, Unreachable
from workers.data.readers import Record
from workers.data.render import Renderer
from workers.data.shapes import Conversation, shape
from workers.data.sources import Source
from workers.data.task_shapes import Row, shape_pair, shape_prompt
from workers.errors import InputError
from workers.model.viewer import Viewer
from workers.spec import Data
from workers.spec.data import PAIR
from workers.storage import hashed

_CONTEXT = "the model's context"

_Rendered = tuple[Conversation | str, list[TokenSequence], str]  # and the reply, as typed


@dataclass(frozen=True)
class Kept:
    example: Example
    group: int  # a seeded hash of the prompt or its first image, which decides what is held out
    truncated: bool
    content: Conversation | str
    length: int  # of its longest sequence, before any cut


@dataclass(frozen=True)
class Dropped:
    reason: str
    detail: str  # place and cause
    length: int = 0  # of its longest sequence, if it got that far


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        data: Data,
        context: int | None,
        task: str = "sft",
        viewer: Viewer | None = None,
        could_see: bool = False,
    ) -> None:
        """`could_see` is for a job of text on a model that takes images."""
        self.could_see = could_see
        self._tokenizer, self._renderer = tokenizer, Renderer(tokenizer, data.train_on, viewer)
        self._data, self.context, self._task, self.viewer = data, context, task, viewer
        room = (
            context - (task == "grpo") if context else data.max_length
        )  # a prompt must leave some to answer
        self.limit = min(data.max_length, room)
        self.block_length = self.limit if task == "pretrain" else None

    def encode(self, source: Source, record: Record) -> Kept | Dropped:
        place = f"{source.path} {record.place}"
        render = {"dpo": self._pair, "grpo": self._prompt}.get(self._task, self._example)
        try:
            row = record.parse()
            self._check_no_late_image(row, source := source.for_row(row))
            content, sequences, reply = render(row, source)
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
            if not (sequences := self._cut(sequences)):
                return Dropped("overlong", f"{cause}, and truncating leaves nothing to train", longest)

        shown = {name for role, name in source.columns.named.items() if role not in ("completion", *PAIR)}
        example = Example(
            tuple(sequences),
            prompt="" if isinstance(content, str) else labelled_prompt(content),
            reply=reply,
            columns={name: cell for name, cell in row.items() if name not in shown},
            origin=f"{PurePath(source.path).name} {record.place}".encode(errors="replace").decode(),
        )
        opening = [content] if isinstance(content, str) else content.opening
        group = hashed(self._data.seed, [image.name for image in sequences[-1].images[:1]] or opening)
        return Kept(example, group, is_long, content, longest)

    def _example(self, row: Row, source: Source) -> _Rendered:
        content = shape(row, source.columns, source.formats, self._data.system)
        self._check_weights(content)
        sequences = self._renderer.render(_beside(source, content))
        return content, sequences, "" if isinstance(content, str) else self._reply(content, sequences[-1])

    def _pair(self, row: Row, source: Source) -> _Rendered:
        sides = shape_pair(row, source.columns, source.formats, self._data.system)
        sequences = [sequence for side in sides for sequence in self._renderer.render(_beside(source, side))]
        if len(sequences) > 2:
            cause = "an answer has several replies, and the chat template rewrites the earlier ones"
            raise BadRow("template", cause, "Set model.chat_template: chatml")
        if not _differ(sequences):
            raise BadRow("no_preference", "both answers are the same once they are rendered", "Change one")
        return sides[0], sequences, self._reply(sides[0], sequences[0])

    def _prompt(self, row: Row, source: Source) -> _Rendered:
        content, has_reference = shape_prompt(row, source.columns, source.formats, self._data.system)
        (whole,) = self._renderer.render(_beside(source, content))
        start = whole.reply_start
        prompt = TokenSequence.of(whole.ids[:start].tolist(), [0.0] * start, start, whole.images)
        return content, [prompt], self._reply(content, whole) if has_reference else ""

    def _check_no_late_image(self, row: Row, source: Source) -> None:
        """The first rows had no such column, so nothing has said that it is left out."""
        name = self.could_see and not source.asked.columns and usual_image_column(row)
        if not name or source.is_plain_text:
            return
        if name not in (*source.unused, *used_columns(source.columns, source.formats)):
            raise BadRow("image", "the row has an image, and the first rows have none", "Set vision: {}")

    def _check_weights(self, content: Conversation | str) -> None:
        if self._data.train_on == "all" and isinstance(content, Conversation) and content.is_weighted:
            cause = 'a reply has the "weight" 0, but data.train_on: all trains every token'
            raise BadRow("unsupported", cause, "Remove one of them")

    def _reply(self, content: Conversation, last: TokenSequence) -> str:
        """A call to a tool is as the template writes it, since that is how the model answers."""
        if "tool_calls" in content.messages[-1]:
            return str(self._tokenizer.decode(last.ids[last.reply_start : -1].tolist()))
        return str(content.messages[-1]["content"])

    def _cut(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        """Those that still have something to train. A pair needs both, and a difference between them."""
        cut = [
            replace(one, ids=one.ids[: self.limit], weights=one.weights[: self.limit]) for one in sequences
        ]
        left = [one for one in cut if one.weights.any()]
        return [] if self._task == "dpo" and not (len(left) == 2 and _differ(left)) else left


def _beside(source: Source, content: Conversation | str) -> Conversation | str:
    return (
        content if isinstance(content, str) or not content.images else replace(content, folder=source.folder)
    )


def labelled_prompt(content: Conversation) -> str:
    """With its images by name, so that one question about two images is two prompts."""
    prompt = content.prompt
    for written in content.images[len(content.images) - prompt.count(SLOT) :]:
        prompt = prompt.replace(SLOT, f"[image {ImageRef(written).label}] ", 1)
    return prompt


def _differ(pair: list[TokenSequence]) -> bool:
    return pair[0].ids.tobytes() != pair[1].ids.tobytes()


def nothing_left(key: str, first: Dropped) -> InputError:
    room = "Use a model with a longer context" if _CONTEXT in first.detail else "Raise data.max_length"
    fix = f"{room}, or shorten the rows" if first.reason == "overlong" else "Correct the rows"
    return InputError(f"{key}: every row was dropped. The first is {first.detail}. {fix}.")
