"""Finds the unused columns that change what a row means, so that none is left out unless the spec says so."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_text, texts_in, verdict_in
from workers.data.formats.column_names import (
    LIKELY_ANSWERS,
    OPTIONAL_NAMES,
    first_match,
    is_metadata,
    plain_name,
)
from workers.data.formats.columns import ColumnConfig, used_columns
from workers.data.formats.conversations import Formats, Row
from workers.data.formats.fields import has_content
from workers.data.formats.image_cells import looks_like_images
from workers.data.formats.messages import parsed, roles_in
from workers.errors import InputError
from workers.sections import Columns

_RECORDING = re.compile(
    r"(?is)data:(audio|video)/.*|\S.*\.(wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm)(\?.*)?"
)
_MARK = re.compile(r"<(image|audio|video)>")
_SPEAKER = re.compile(r"\n|\w: ")


@dataclass(frozen=True)
class Meaning:
    """What a well-known column is."""

    holds: str
    fix: str  # with {key} for the spec's section, and {name} for the column
    role: str | None = None  # the key of `data.columns` that reads it
    names: str = ""  # a pattern for its plain names
    fits: Callable[[Any], bool] = lambda _: True  # whether a cell is of this kind
    is_about_reply: bool = False  # so it matters only where the row's reply is imitated


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\.?\d[\d.,/e+-]*\s*", as_text(cell, "")))


def _is_setting(cell: Any) -> bool:
    """As in `reasoning: high`, or `thinking: {"budget_tokens": 1024}`."""
    return isinstance(cell, dict) or bool(re.fullmatch(r"[\w.+-]{,12}", str(cell), re.ASCII))


_SET = "Set {key}.columns.%s: {name}"
SYSTEM = Meaning("a system prompt", _SET % "system", "system", "|".join(OPTIONAL_NAMES["system"]))
TOOLS = Meaning(
    "tools",
    _SET % "tools",
    "tools",
    "|".join((*OPTIONAL_NAMES["tools"], "available tools")),
    lambda cell: not isinstance(cell := parsed(cell), str) and '"name"' in as_text(cell, ""),
)
HISTORY = Meaning(
    "earlier turns",
    _SET % "history",
    "history",
    r"((chat|conversation|dialog(ue)?|message) )?history|(previous|prior) (turns|messages)",
    lambda cell: not isinstance(cell, str) or cell.lstrip().startswith("[") or bool(_SPEAKER.search(cell)),
)
CHAT = Meaning(
    "a conversation",
    "Set {key}.columns: {{messages: {name}}}",
    names=r"messages|conversations?|contents|chat|dialog(ue)?|turns",
    fits=lambda cell: bool(roles_in(cell)),
)
PASSAGE = Meaning(
    "what the prompt is about",
    "Set {key}.columns.input: {name} to show it after the prompt, or use it in {key}.format",
    "input",
    r"(.* )?(contexts?|passages?)|ctxs?|documents?|docs|articles?|paragraphs?|story|evidence|support"
    r"|knowledge|background|facts?|hint|premise|hypothesis|(db |database )?schema|table|(starter )?code"
    r"|transcript|(answer )?(choices|options)|endings|((option|choice|ending) ?|op)[a-e\d]|[a-e]",
)
# Beside a chat, these are usually copies of it in another form.
PROMPT_PART = Meaning(
    PASSAGE.holds,
    PASSAGE.fix,
    "input",
    r"inputs?|input text|text|contents?|body|query|question|problem|prompt|instruction"
    r"|dialog(ue)?|conversation",
)
REASONING = Meaning(
    "the reasoning behind the reply",
    _SET % "reasoning",
    "reasoning",
    r"(.* )?(reasoning|thinking|cot)( (content|trace|trajectory|process))?|thoughts?|think|rationale"
    r"|chain of thought|solution",
    lambda cell: not _is_setting(cell),
    is_about_reply=True,
)
CALLS = Meaning(
    "the reply's calls to tools",
    "Move them into the assistant's message",
    names=r"(tool|function) calls?",
    fits=lambda cell: isinstance(parsed(cell), list | dict),
    is_about_reply=True,
)
LABEL = Meaning(
    "a mark that the answer is bad",
    _SET % "label" + " to drop such rows",
    "label",
    r"labels?|kto tag|(is )?(correct|good|safe|valid|accepted|desirable|preferred|chosen|helpful)|correctness"
    r"|verdict|thumbs( up)?|(user )?feedback|vote|liked|approved|passed|success|quality|rating|weight",
    lambda cell: verdict_in(cell) is False,
    is_about_reply=True,
)
RATING = Meaning(
    "a rating of the answer",
    "Remove it along with the rows that it rates badly",
    names=r"((overall|quality|user|human) )?(score|rating)|reward|helpfulness|correctness|quality",
    fits=_is_number,
    is_about_reply=True,
)
REPLY = Meaning(
    "the reply that the messages await",
    "Set {key}.columns: {{prompt: {messages}, completion: {name}}}",
    names=r"completion|answer|response|output|reply|target|choices|candidates|ideal",
    is_about_reply=True,
)
PAIR = Meaning(
    "the better of two replies", "Set task: dpo", names=r"chosen|preferred output", is_about_reply=True
)
LINK = Meaning(
    "the id of earlier turns that the provider keeps",
    "Write those turns into the row",
    names=r"previous response id|cached ?content",
)
TEMPLATE_OPTIONS = Meaning(
    "options for the chat template",
    "Set them for all rows in model.chat_template_kwargs",
    names="chat template kwargs",
)
ANSWER = Meaning("an answer to the text", "Set {key}.columns: {{prompt: text, completion: {name}}}")
IMAGE = Meaning("an image", "Name a vision-language model and set vision: {{}}")
RECORDING = Meaning(
    "audio or video",
    "Only text and images can be trained on, so remove those rows",
    names=r"(audio|video|speech|wav)s?( (url|path|file|data|bytes))?",
    fits=lambda cell: verdict_in(cell) is None,
)

_NAMED = (
    TEMPLATE_OPTIONS,
    RECORDING,
    REPLY,
    PAIR,
    SYSTEM,
    TOOLS,
    HISTORY,
    LINK,
    CHAT,
    PASSAGE,
    PROMPT_PART,
    REASONING,
    CALLS,
    RATING,
    LABEL,
)


def refuse_left_out(place: str, row: Row, columns: Columns, formats: Formats, config: ColumnConfig) -> None:
    for name, meaning in left_out(row, columns, formats, config):
        if not _is_left_out_by_mapping(name, meaning, row, config):
            raise left_out_error(place, name, meaning, columns, config)


def left_out_error(
    place: str, name: str, meaning: Meaning, columns: Columns, config: ColumnConfig
) -> InputError:
    is_homeless = columns.messages and meaning.role in ("input", "history")
    fix = "Move it into the messages" if is_homeless else meaning.fix
    fix = fix.format(key=config.key, name=name, messages=columns.messages)
    cause = f'column "{name}" seems to hold {meaning.holds}, which the model would not see'
    return InputError(f"{place}: {cause}. {fix}. To leave it out, list it in data.ignore_columns.")


def _is_left_out_by_mapping(name: str, meaning: Meaning, row: Row, config: ColumnConfig) -> bool:
    """Tells whether the spec chose the other columns, from first rows that have this one too.

    Nobody is taken to mean that of an answer marked false, or of media that the text refers to.
    """
    builds_prompt = config.format and config.format.prompt and meaning.role in ("input", "history")
    is_false = meaning is LABEL and as_text(row[name], "").strip().lower() == "false"
    is_referred_to = meaning in (IMAGE, RECORDING) and any(map(_MARK.search, texts_in(row)))
    is_chosen = name in config.first_names and (config.lists_columns or builds_prompt)
    return bool(is_chosen) and not (is_false or is_referred_to)


def left_out(
    row: Row, columns: Columns, formats: Formats, config: ColumnConfig
) -> Iterator[tuple[str, Meaning]]:
    """Yields each unused column whose cell changes the row's meaning, unless the spec ignores it."""
    is_plain_text = columns.text or "text" in formats
    if is_plain_text and (config.lists_columns or formats or not config.dataset_type.is_supervised):
        return
    used = used_columns(columns, formats)
    for name, cell in row.items():
        if name in used or not has_content(cell) or config.ignores(name):
            continue
        if is_plain_text:  # by the first row, which had no such column
            if first_match([name], *LIKELY_ANSWERS):
                yield name, ANSWER
            continue
        with suppress(BadRow):  # a cell that is not text, and is not needed
            fitting = (
                meaning
                for meaning in meanings_of(name)
                if _applies(meaning, row, columns, config) and meaning.fits(cell)
            )
            meaning = next(fitting, None) or _media_in(name, cell)
            if meaning and not _adds_nothing(cell, meaning, [row[key] for key in row if key in used]):
                yield name, meaning


@lru_cache(maxsize=1024)
def meanings_of(name: str) -> list[Meaning]:
    return [meaning for meaning in _NAMED if re.fullmatch(meaning.names, plain_name(name))]


def _applies(meaning: Meaning, row: Row, columns: Columns, config: ColumnConfig) -> bool:
    if meaning.is_about_reply and not config.dataset_type.is_supervised:
        return False
    if meaning in (REPLY, PAIR):
        return roles_in(row.get(columns.messages or ""))[-1:] in (["user"], ["tool"])
    return not (columns.messages and meaning in (PROMPT_PART, CHAT))


def _media_in(name: str, cell: Any) -> Meaning | None:
    """Recognises media under any name by a file's extension, and a bare URL in a column named for images."""
    if is_metadata(name):
        return None
    cell = parsed(cell)
    if any(
        _RECORDING.fullmatch(item)
        for item in (cell if isinstance(cell, list) else [cell])
        if isinstance(item, str)
    ):
        return RECORDING
    is_named = bool(
        {*plain_name(name).split()} & {"image", "images", "img", "picture", "photo", "screenshot"}
    )
    if not is_named:
        as_text(cell, name)  # which refuses bytes of no known kind
    return IMAGE if looks_like_images(cell, or_any_url=is_named) else None


def _adds_nothing(cell: Any, meaning: Meaning, used_cells: list[Any]) -> bool:
    """Tells whether the model sees all of a cell's text anyway, or the cell is the whole row in one text."""
    if meaning in (LABEL, RATING, REPLY, PAIR):
        return False
    texts, shown = texts_in(parsed(cell)), [text for used in used_cells for text in texts_in(parsed(used))]
    whole, all_shown = " ".join(texts), " ".join(shown)
    is_rendering = meaning is PROMPT_PART and all(text in whole for text in shown)
    return is_rendering or all(text in all_shown for text in texts)
