"""Guesses at columns whose roles are not clear. An error, `init` and the page offer them."""

import re
from typing import Any

from workers.data.formats.column_names import (
    LIKELY_ANSWERS,
    first_match,
    has_pairs,
    matching_names,
    text_columns,
    usual_image_column,
)
from workers.data.formats.columns import ColumnConfig, UnknownColumns, quoted
from workers.data.formats.conversations import Row
from workers.data.formats.left_out import left_out
from workers.data.formats.meanings import (
    CHAT,
    HISTORY,
    PASSAGE,
    PROMPT_PART,
    RECORDING,
    SYSTEM,
    TOOLS,
    meanings_of,
)
from workers.data.formats.messages import roles_in
from workers.sections import Columns


def with_guesses(error: UnknownColumns, row: Row, config: ColumnConfig) -> UnknownColumns:
    """Returns the error with advice, which `row` is the ground for."""
    row = {name: cell for name, cell in row.items() if not config.ignores(name)}
    dataset_type, names = config.dataset_type, list(row)
    guess, vision_guess, other = _guess(row, config), None, ""
    if dataset_type.is_supervised and matching_names(names, "text") and "text" not in guess:
        other = ", or {text: text} for plain text"
    if (image := _image_column(row, config)) and len(row) > 1:
        others = {name: cell for name, cell in row.items() if name != image}
        roles = _guess(others, config)
        if dataset_type.has_labels and len(texts := text_columns([*others])) == 1:
            roles = {"completion": texts[0]}
        vision_guess = {"image": image} | ({"completion": roles["text"]} if "text" in roles else roles)
        other = f", or {_as_yaml(vision_guess)} for a vision-language model"
    if not dataset_type.takes_pairs and has_pairs(names):
        other = ", or set task: dpo to learn from its pairs"
    advice = f"Set {config.key}.columns, such as {_as_yaml(guess)}{other}."
    nested = _nested_column(row, guess)
    recordings = [name for name, meaning in left_out(row, Columns(), {}, config) if meaning is RECORDING]
    if recordings:
        advice = (
            f'Column "{recordings[0]}" seems to hold audio or video, which cannot be trained on. {advice}'
        )
    elif nested:
        cause = f'Column "{nested}" has {quoted(_keys_in(row[nested])[:5])} nested inside it'
        advice = f"{cause}. Make them columns, with a row for each example, or set {config.key}.columns."
    unknown = UnknownColumns(f"{error} {advice}")
    unknown.names, unknown.guess, unknown.vision_guess = names, guess, vision_guess
    unknown.is_hopeless = bool(nested or recordings)
    return unknown


def _guess(row: Row, config: ColumnConfig) -> dict[str, str]:
    dataset_type = config.dataset_type
    chats = [name for name, cell in row.items() if {"user", "assistant"} <= {*roles_in(cell)}]
    whole = [name for name in chats if roles_in(row[name])[-1] == "assistant"]
    if whole and dataset_type.is_supervised:
        guess = {"messages": whole[0]}
    else:
        likely = [name for name in text_columns([*row]) if _may_be_prompt_or_answer(name, row[name])]
        guess = dataset_type.guess_columns(likely if len(likely) > 1 else [*row])
    formatted = config.format.named if config.format else {}
    for name, meaning in left_out(row, Columns(**guess), {}, config):
        role = meaning.role if meaning in (SYSTEM, TOOLS, HISTORY, PASSAGE) else None
        if role and not dataset_type.misfit({*guess, role}):
            guess.setdefault(role, name)
    return {role: name for role, name in guess.items() if role not in formatted}


def _may_be_prompt_or_answer(name: str, cell: Any) -> bool:
    if first_match([name], *LIKELY_ANSWERS):
        return True
    is_aside = any(meaning not in (CHAT, PROMPT_PART) for meaning in meanings_of(name)) and len(name) > 1
    return not (is_aside or isinstance(cell, bool))


def _image_column(row: Row, config: ColumnConfig) -> str | None:
    if config.dataset_type.joins_documents:
        return None
    named = config.columns.image if config.columns else None
    return first_match([*row], named) if named else usual_image_column(row)


def _nested_column(row: Row, guess: dict[str, str]) -> str | None:
    """Finds a column of objects that has the answers inside it, or that the guess would show as JSON."""
    for name, cell in row.items():
        if (keys := _keys_in(cell)) and not roles_in(cell) and name != usual_image_column(row):
            has_answers = first_match(
                keys, "output", "answer", "answers", "answer start", "response", "messages"
            )
            if has_answers or name in (guess.get("prompt"), guess.get("text")):
                return name
    return None


def _keys_in(cell: Any) -> list[str]:
    """Lists the keys of the objects in a cell, at any depth."""
    items = [*cell.values()] if isinstance(cell, dict) else cell[:1] if isinstance(cell, list) else []
    own = [*cell] if isinstance(cell, dict) else []
    return [*dict.fromkeys([*own, *(key for item in items for key in _keys_in(item))])]


def _as_yaml(guess: dict[str, str]) -> str:
    names = {role: quoted([name]) if re.search(r"\W|^\d", name) else name for role, name in guess.items()}
    return "{" + ", ".join(f"{role}: {name}" for role, name in names.items()) + "}"
