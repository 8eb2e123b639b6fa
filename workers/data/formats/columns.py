"""Maps a file's columns to roles: as the spec says, or by their names where there is no doubt."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from string import Formatter

from workers.data.formats.column_names import IMAGE_NAMES, first_match, has_pairs, matching_names
from workers.data.formats.conversations import Formats
from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.errors import InputError, nearest
from workers.sections import Columns, Format

_OPTIONAL = {
    "system": ("system",),
    "tools": ("tools", "functions"),
    "input": ("input",),
    "history": ("history",),
    "image": IMAGE_NAMES,
}


class UnknownColumns(InputError):
    names: list[str]
    guess: dict[str, str]  # a value for data.columns
    vision_guess: dict[str, str] | None  # a better one for a model that takes images


@dataclass(frozen=True)
class ColumnConfig:
    """The spec's settings for one file's columns."""

    columns: Columns | None = None
    format: Format | None = None
    key: str = "data"  # where it says so
    is_table: bool = False  # so a column that the first row lacks is in no row
    dataset_type: DatasetType = SUPERVISED

    def fits(self, names: list[str], cells_below: list[str]) -> bool:
        """Tells whether a row is the header. A title or a label may be the word "chat" too."""
        try:
            columns, _ = choose_columns("", names, self)
        except InputError:
            return False
        return not columns.messages or any(cell.lstrip().startswith("[") for cell in cells_below)


def choose_columns(
    path: str,
    names: list[str],
    config: ColumnConfig,
    later: Collection[str] = (),  # the names in later rows
    chats: Collection[str] = (),  # the columns that hold messages
    image: str | None = None,  # the one that seems to hold images
) -> tuple[Columns, Formats]:
    """Returns the column for each role, and the format strings, with names as the file spells them."""

    def as_spelt(key: str, name: str) -> str:
        if len(matches := matching_names(names, name)) == 1:
            return matches[0]
        match = next(iter(matches), None) or nearest(name, names)
        fix = f'Did you mean "{match}"?' if match else "Name one of those."
        raise InputError(f'{path}: {config.key}.{key} "{name}", but the columns are {_listed(names)}. {fix}')

    formats = {
        role: tuple(
            (text, as_spelt(f"format.{role} has", name) if name else name)
            for text, name, _, _ in Formatter().parse(string)
        )
        for role, string in (config.format.named if config.format else {}).items()
    }
    roles = {
        role: (first_match([*later], name) or name)
        if role in _OPTIONAL and not config.is_table and not matching_names(names, name)
        else as_spelt(f"columns.{role} is", name)
        for role, name in (config.columns.named if config.columns else {}).items()
    }
    in_use = {*roles.values(), *(name for pieces in formats.values() for _, name in pieces)}
    free = [name for name in names if name not in in_use]
    detected = config.dataset_type.detect_columns(free, {*roles, *formats})
    if detected is None:
        raise _unknown(path, names, config, roles.get("image") or image)
    optional = [role for role in detected if role in _OPTIONAL]
    roles = {role: name for role, name in detected.items() if role not in _OPTIONAL} | roles
    is_detected = not config.columns or set(config.columns.named) == {"image"}
    if is_detected and "text" not in (*roles, *formats) and "system" not in formats:
        optional.append("system")
    if "messages" in roles or any(roles.get(role) in chats for role in ("prompt", "completion", "chosen")):
        optional.append("tools")
    for role in optional:  # under its usual name if no row so far has it, since a later one may
        if (name := first_match([*names, *later], *_OPTIONAL[role]) or role) not in in_use:
            roles.setdefault(role, name)
    return Columns(**roles), formats


def _unknown(path: str, names: list[str], config: ColumnConfig, image: str | None) -> UnknownColumns:
    def unformatted(guess: dict[str, str]) -> dict[str, str]:
        formatted = config.format.named if config.format else {}
        return {role: name for role, name in guess.items() if role not in formatted}

    dataset_type = config.dataset_type
    guess, vision_guess, other = unformatted(dataset_type.guess_columns(names)), None, ""
    if dataset_type.is_supervised and matching_names(names, "text") and "text" not in guess:
        other = ", or {text: text} for plain text"
    if image and not dataset_type.joins_documents and (rest := [name for name in names if name != image]):
        roles = dataset_type.guess_columns(rest)
        guess = unformatted(roles)
        captioned = {"completion": roles["text"]} if "text" in roles else roles
        vision_guess = {"image": image} | unformatted(captioned)
        other = f", or {_as_yaml(vision_guess)} for a vision-language model"
    if not dataset_type.takes_pairs and has_pairs(names):
        other = ", or set task: dpo to learn from its pairs"
    cause = f"cannot tell which of the columns {_listed(names)} to train on"
    error = UnknownColumns(f"{path}: {cause}. Set {config.key}.columns, such as {_as_yaml(guess)}{other}.")
    error.names, error.guess, error.vision_guess = names, guess, vision_guess
    return error


def _as_yaml(guess: dict[str, str]) -> str:
    names = {role: _listed([name]) if re.search(r"\W|^\d", name) else name for role, name in guess.items()}
    return "{" + ", ".join(f"{role}: {name}" for role, name in names.items()) + "}"


def _listed(names: list[str]) -> str:
    return ", ".join(json.dumps(name, ensure_ascii=False) for name in names)


def used_columns(columns: Columns, formats: Formats) -> set[str | None]:
    return {*columns.named.values(), *(name for pieces in formats.values() for _, name in pieces)}
