"""Recognises a column's role by its name."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from workers.data.formats.image_cells import looks_like_images

PROMPT_NAMES: tuple[str, ...] = ("prompt", "question", "instruction", "input")
# A rarer name counts only where none of the usual ones is present.
_PROMPTS = (PROMPT_NAMES, ("query", "problem", "user", "human", "inputs"))
_ANSWERS = ("completion", "answer", "response", "output")
_COMPLETIONS = (_ANSWERS, ("reply", "solution", "target", "assistant", "targets"))
CHAT_NAMES = ("messages", "conversations", "contents")
PAIR_NAMES: dict[str, tuple[str, ...]] = {
    "chosen": ("chosen", "preferred output", "chosen response", "response chosen"),
    "rejected": ("rejected", "non preferred output", "rejected response", "response rejected"),
}
IMAGE_NAMES = ("image", "images", "image path", "image url", "img", "picture")
# The roles that a row may lack, and the names under which they are looked for.
OPTIONAL_NAMES: dict[str, tuple[str, ...]] = {
    "system": (
        "system",
        "system prompt",
        "system message",
        "system instruction",
        "systeminstruction",
        "systemprompt",
        "sys prompt",
        "instructions",
    ),
    "tools": ("tools", "functions", "toolconfig", "tool config"),
    "history": ("history",),
    "input": ("input",),
    "image": IMAGE_NAMES,
    "reasoning": (),
    "label": (),
}
_METADATA = {"id", "url", "source", "meta", "metadata", "timestamp"}
LIKELY_ANSWERS = (*_ANSWERS, *_COMPLETIONS[1], "chosen", "preferred output", "label", "category")
_NUMBERING = re.compile(r"(.* )?id|index|column \d+|unnamed: \d+")


def detect_supervised(names: list[str], known: set[str]) -> dict[str, str] | None:
    """Finds a column for each role that is not `known` yet. Returns None if in doubt."""
    if known & {"messages", "text"}:
        return {}
    is_alpaca = "prompt" not in known and bool(first_match(names, "instruction"))
    extra = first_match(names, "input") if is_alpaca else None
    pair = detect_pair([name for name in names if name != extra], known, rare=False)
    if not known & {"prompt", "completion"}:
        # Beside a pair, a column such as "Messages" may be a count.
        if (chat := first_match(names, *CHAT_NAMES)) and (chat == "messages" or not pair):
            return {"messages": chat}
        # Beside any other column, `text` is as likely to be a prompt whose label would be ignored.
        is_alone = {plain_name(name) for name in names} <= {*_METADATA, "text"}
        if is_alone and (text := first_match(names, "text")):
            return {"text": text}
    if pair is None:
        return detect_pair(names, known, rare=True)
    return pair | {"input": "input"} if is_alpaca else pair


def detect_captioned(names: list[str], known: set[str]) -> dict[str, str] | None:
    """Detects as `detect_supervised` does, but an image column may be the whole prompt."""
    found = detect_supervised(names, known)
    if "image" not in known:
        return found
    if found is not None:
        return {"completion": found["text"]} if "text" in found else found
    others = [name for name in names if not is_metadata(name)]
    is_clear = "completion" in known or len(others) == 1
    return detect_pair(others, known | {"prompt"}, rare=True) if is_clear else None


def guess_supervised(names: list[str]) -> dict[str, str]:
    """Takes the first column for the prompt and the last for the completion, unless names say otherwise."""
    texts = text_columns(names)
    if len(texts) == 1:
        return {"text": texts[0]}
    answer = first_match(texts, *LIKELY_ANSWERS)
    others = [name for name in texts if name != answer]
    prompt = first_match(others, *_PROMPTS[0], *_PROMPTS[1], "text") or others[0]
    return {"prompt": prompt, "completion": answer or [name for name in others if name != prompt][-1]}


def text_columns(names: list[str]) -> list[str]:
    """Returns the names that are not metadata, and at least one."""
    return list(dict.fromkeys([name for name in names if not is_metadata(name)] or names or ["text"]))


def detect_prompt(names: list[str], known: set[str]) -> dict[str, str] | None:
    if (found := detect_supervised(names, known | {"completion"})) is not None:
        return found
    return {"messages": chat} if (chat := first_match(names, *CHAT_NAMES)) else None


def detect_pair(names: list[str], known: set[str], rare: bool) -> dict[str, str] | None:
    pair = {}
    for role, (usual, rarer) in (("prompt", _PROMPTS), ("completion", _COMPLETIONS)):
        if role not in known:
            found = [name for name in names if plain_name(name) in usual]
            found = found or [name for name in names if rare and plain_name(name) in rarer]
            if len(found) != 1:
                return None
            pair[role] = found[0]
    return pair


def image_column(names: list[str]) -> str | None:
    return first_match(names, *IMAGE_NAMES)


def usual_image_column(row: dict[str, Any]) -> str | None:
    """Finds the column that has both a usual name for images, and images in its cell."""
    named = (name for name in row if plain_name(name) in IMAGE_NAMES)
    return image_column([name for name in named if looks_like_images(row[name])])


def is_metadata(name: str) -> bool:
    return plain_name(name) in _METADATA or bool(_NUMBERING.fullmatch(plain_name(name)))


def has_pairs(names: list[str]) -> bool:
    return all(first_match(names, *usual) for usual in PAIR_NAMES.values())


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(" \ufeff\u200b")


def matching_names(names: list[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if plain_name(name) == plain_name(wanted)]


def first_match(names: list[str], *wanted: str) -> str | None:
    return next((name for usual in wanted for name in matching_names(names, usual)), None)
