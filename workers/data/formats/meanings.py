"""The well-known columns that change what a row means."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workers.data.formats.cells import as_text, verdict_in
from workers.data.formats.column_names import (
    OPTIONAL_NAMES,
    plain_name,
)
from workers.data.formats.messages import parsed, roles_in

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


@lru_cache(maxsize=1024)
def meanings_of(name: str) -> list[Meaning]:
    return [meaning for meaning in _NAMED if re.fullmatch(meaning.names, plain_name(name))]
