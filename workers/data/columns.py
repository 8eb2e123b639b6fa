"""Which of a file's columns play which part: as the spec says, or by their names where there is no doubt."""

import json
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from string import Formatter
from typing import Any

from workers.data.image_cells import looks_like_images
from workers.errors import InputError, nearest
from workers.spec import Columns, Format

# A rarer name counts only where none of the usual ones is present.
_PROMPTS = (("prompt", "question", "instruction", "input"), ("query", "problem", "user", "human", "inputs"))
_COMPLETIONS = (
    ("completion", "answer", "response", "output"),
    ("reply", "solution", "target", "assistant", "targets"),
)
_CHATS = ("conversations", "conversation", "chat", "dialogue")
_DOCUMENTS = ("text", "content", "document", "body")
_SIDES = {
    "chosen": ("chosen", "preferred output", "chosen response", "response chosen"),
    "rejected": ("rejected", "non preferred output", "rejected response", "response rejected"),
}
_IMAGES = ("image", "images", "image path", "image url", "img", "picture")
_METADATA = {"id", "url", "source", "meta", "metadata", "timestamp"}
_OPTIONAL = {
    "system": ("system",),
    "tools": ("tools", "functions"),
    "input": ("input",),
    "history": ("history",),
    "image": _IMAGES,
}
_LIKELY_ANSWERS = (*_COMPLETIONS[0], *_COMPLETIONS[1], "chosen", "preferred output", "label", "category")
_NUMBERING = re.compile(r"(.* )?id|index|column \d+|unnamed: \d+")
_NEEDS_QUOTES = r"\W|^\d"

Pieces = tuple[tuple[str, str | None], ...]  # of a format string: some text, then a column's name


class UnknownColumns(InputError):
    names: list[str]
    guess: dict[str, str]  # a value for data.columns
    seeing: dict[str, str] | None  # a better one for a model that takes images


@dataclass(frozen=True)
class Asked:
    """What the spec says about a file."""

    columns: Columns | None = None
    format: Format | None = None
    key: str = "data"  # where it says so
    is_table: bool = False  # so a column that the first row lacks is in no row
    task: str = "sft"

    def fits(self, names: list[str], cells_below: list[str]) -> bool:
        """Whether a row is the header. A title or a label may be the word "chat" too."""
        try:
            columns, _ = choose_columns("", names, self)
        except InputError:
            return False
        return not columns.messages or any(cell.lstrip().startswith("[") for cell in cells_below)


def choose_columns(
    path: str,
    names: list[str],
    asked: Asked,
    later: Collection[str] = (),
    chats: Collection[str] = (),
    image: str | None = None,
) -> tuple[Columns, dict[str, Pieces]]:
    """With each name as the file spells it.

    `later` are the names in later rows, `chats` hold messages, and `image` seems to hold images.
    """

    def spelt(key: str, name: str) -> str:
        if len(matches := _matches(names, name)) == 1:
            return matches[0]
        match = next(iter(matches), None) or nearest(name, names)
        fix = f'Did you mean "{match}"?' if match else "Name one of those."
        raise InputError(f'{path}: {asked.key}.{key} "{name}", but the columns are {_listed(names)}. {fix}')

    formats = {
        role: tuple(
            (text, name and spelt(f"format.{role} has", name))
            for text, name, _, _ in Formatter().parse(string)
        )
        for role, string in (asked.format.named if asked.format else {}).items()
    }
    roles = {
        role: (_first([*later], name) or name)
        if role in _OPTIONAL and not asked.is_table and not _matches(names, name)
        else spelt(f"columns.{role} is", name)
        for role, name in (asked.columns.named if asked.columns else {}).items()
    }
    in_use = {*roles.values(), *(name for pieces in formats.values() for _, name in pieces)}
    free = [name for name in names if name not in in_use]
    detected = _DETECTORS[asked.task](free, {*roles, *formats})
    if "image" in roles and asked.task == "sft":
        detected = _captioned(detected, free, {*roles, *formats})
    if detected is None:
        raise _unknown(path, names, asked, roles.get("image") or image)
    optional = [role for role in detected if role in _OPTIONAL]
    roles = {role: name for role, name in detected.items() if role not in _OPTIONAL} | roles
    if (
        (not asked.columns or set(asked.columns.named) == {"image"})
        and "text" not in (*roles, *formats)
        and "system" not in formats
    ):
        optional.append("system")
    if "messages" in roles or any(roles.get(role) in chats for role in ("prompt", "completion", "chosen")):
        optional.append("tools")
    for role in optional:  # under its usual name if no row so far has it, since a later one may
        if (name := _first([*names, *later], *_OPTIONAL[role]) or role) not in in_use:
            roles.setdefault(role, name)
    return Columns(**roles), formats


def _captioned(detected: dict[str, str] | None, names: list[str], known: set[str]) -> dict[str, str] | None:
    """Where no column asks, the image is the whole prompt."""
    if detected is None:
        others = [name for name in names if not is_metadata(name)]
        return (
            _pair(others, known | {"prompt"}, rare=True)
            if "completion" in known or len(others) == 1
            else None
        )
    return {"completion": detected["text"]} if "text" in detected else detected


def _unknown(path: str, names: list[str], asked: Asked, image: str | None) -> UnknownColumns:
    def written(guess: dict[str, str]) -> str:
        pairs = (
            f"{role}: {json.dumps(name, ensure_ascii=False) if re.search(_NEEDS_QUOTES, name) else name}"
            for role, name in guess.items()
        )
        return f"{{{', '.join(pairs)}}}"

    def unformatted(guess: dict[str, str]) -> dict[str, str]:
        return {
            role: name for role, name in guess.items() if not (asked.format and role in asked.format.named)
        }

    guess, seeing, other = unformatted(_guess(names, asked.task)), None, ""
    if asked.task == "sft" and _matches(names, "text") and "text" not in guess:
        other = ", or {text: text} for plain text"
    if image and asked.task != "pretrain" and (rest := [name for name in names if name != image]):
        roles = _guess(rest, asked.task)
        guess = unformatted(roles)
        seeing = {"image": image} | unformatted({"completion": roles["text"]} if "text" in roles else roles)
        other = f", or {written(seeing)} for a vision-language model"
    if asked.task != "dpo" and has_pairs(names):
        other = ", or set task: dpo to learn from its pairs"
    error = UnknownColumns(
        f"{path}: cannot tell which of the columns {_listed(names)} to train on. Set {asked.key}.columns, "
        f"such as {written(guess)}{other}."
    )
    error.names, error.guess, error.seeing = names, guess, seeing
    return error


def _listed(names: list[str]) -> str:
    return ", ".join(json.dumps(name, ensure_ascii=False) for name in names)


def _guess(names: list[str], task: str) -> dict[str, str]:
    """The first column asks and the last answers, unless their names say otherwise."""
    texts = [name for name in names if not is_metadata(name)]
    texts = list(dict.fromkeys(texts or names or ["text"]))
    if task == "dpo":
        usual: dict[str, tuple[str, ...]] = {"prompt": _PROMPTS[0]} if len(texts) > 2 else {}
        known = {role: _first(texts, *spellings) for role, spellings in (usual | _SIDES).items()}
        rest = (name for name in texts if name not in known.values())
        return {role: name or next(rest, "…") for role, name in known.items()}
    if len(texts) == 1 or task == "pretrain":
        return {"prompt" if task == "grpo" else "text": texts[0]}
    answer = _first(texts, *_LIKELY_ANSWERS)
    others = [name for name in texts if name != answer]
    prompt = _first(others, *_PROMPTS[0], *_PROMPTS[1], "text") or others[0]
    return {"prompt": prompt, "completion": answer or [name for name in others if name != prompt][-1]}


def _detect(names: list[str], known: set[str]) -> dict[str, str] | None:
    """The parts that are still missing."""
    if known & {"messages", "text"}:
        return {}
    # A name that is spelt exactly goes before one that only matches.
    pair = _pair([name for name in names if name == _plain(name)], known, rare=False)
    chat = None if known & {"prompt", "completion"} else _first(names, "messages")
    if chat and (chat == "messages" or not pair):
        return {"messages": chat}
    if pair is not None and not _alpaca(names, known):
        return pair
    if known & {"prompt", "completion"}:
        return _alpaca(names, known) or _pair(names, known, rare=True)
    if alpaca := _alpaca(names, known):
        return alpaca
    if pair := _pair(names, known, rare=False):
        return pair
    if chat := _first(names, *_CHATS):
        return {"messages": chat}
    # Beside any other column, `text` is as likely to be a prompt whose label would be ignored.
    if (text := _first(names, "text")) and {_plain(name) for name in names if name != text} <= _METADATA:
        return {"text": text}
    return _pair(names, known, rare=True)


def used_columns(columns: Columns, formats: dict[str, Pieces]) -> set[str | None]:
    return {*columns.named.values(), *(name for pieces in formats.values() for _, name in pieces)}


def image_column(names: list[str]) -> str | None:
    return _first(names, *_IMAGES)


def usual_image_column(row: dict[str, Any]) -> str | None:
    """By its name and its cell."""
    return image_column([name for name in row if _plain(name) in _IMAGES and looks_like_images(row[name])])


def is_metadata(name: str) -> bool:
    return _plain(name) in _METADATA or bool(_NUMBERING.fullmatch(_plain(name)))


def has_pairs(names: list[str]) -> bool:
    return all(_first(names, *usual) for usual in _SIDES.values())


def _detect_document(names: list[str], known: set[str]) -> dict[str, str] | None:
    if "text" in known:
        return {}
    return {"text": name} if (name := _first(names, *_DOCUMENTS)) else None


def _detect_pair(names: list[str], known: set[str]) -> dict[str, str] | None:
    """There may be no prompt, since each side may be a whole conversation."""
    sides = {role: _first(names, *usual) or "" for role, usual in _SIDES.items() if role not in known}
    if not all(sides.values()):
        return None
    others = [name for name in names if name not in sides.values()]
    question = _detect_question(others, known)
    return None if question is None and _first(others, *_PROMPTS[0]) else sides | (question or {})


def _detect_prompt(names: list[str], known: set[str]) -> dict[str, str] | None:
    """With its reference, if it has one."""
    found = _detect(names, known)
    if found is None:
        return _detect_question(names, known)
    if "messages" in {*found, *known}:
        return found | (_pair(names, known | {"prompt"}, rare=True) or {})
    return {"prompt": found["text"]} if "text" in found else found


def _detect_question(names: list[str], known: set[str]) -> dict[str, str] | None:
    if (found := _detect(names, known | {"completion"})) is not None:
        return found
    return {"messages": chat} if (chat := _first(names, "messages", *_CHATS)) else None


_DETECTORS = {"sft": _detect, "pretrain": _detect_document, "dpo": _detect_pair, "grpo": _detect_prompt}


def _pair(names: list[str], known: set[str], rare: bool) -> dict[str, str] | None:
    pair = {}
    for role, (usual, rarer) in (("prompt", _PROMPTS), ("completion", _COMPLETIONS)):
        if role not in known:
            found = [name for name in names if _plain(name) in usual]
            found = found or [name for name in names if rare and _plain(name) in rarer]
            if len(found) != 1:
                return None
            pair[role] = found[0]
    return pair


def _alpaca(names: list[str], known: set[str]) -> dict[str, str] | None:
    instruction, extra = _first(names, "instruction"), _first(names, "input")
    pair = _pair([name for name in names if name != extra], known, rare=False)
    if not (instruction and pair and pair.get("prompt") == instruction):
        return None
    return pair | {"input": "input", "history": "history"}


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(" \ufeff\u200b")


def _matches(names: list[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if _plain(name) == _plain(wanted)]


def _first(names: list[str], *wanted: str) -> str | None:
    return next((name for one in wanted for name in _matches(names, one)), None)
