"""Maps a file's columns to roles: as the spec says, or by their names where there is no doubt."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from string import Formatter

from workers.data.formats.column_names import OPTIONAL_NAMES, first_match, matching_names, plain_name
from workers.data.formats.conversations import Formats
from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.errors import InputError, nearest
from workers.sections import Columns, Format


class UnknownColumns(InputError):
    """The columns' roles are not clear. `open_source` adds the guesses."""

    names: list[str]
    guess: dict[str, str]  # a value for data.columns
    vision_guess: dict[str, str] | None  # a better one for a model that takes images
    is_hopeless: bool  # the rows are nested, or are of audio or video, so no guess is likely to be right
    doubt = ""  # why the names may not be the columns' at all


@dataclass(frozen=True)
class ColumnConfig:
    """The spec's settings for one file's columns."""

    columns: Columns | None = None
    format: Format | None = None
    key: str = "data"  # where it says so
    is_table: bool = False  # so a column that the first row lacks is in no row
    dataset_type: DatasetType = SUPERVISED
    ignored: tuple[str, ...] = ()  # data.ignore_columns
    first_names: frozenset[str] = frozenset()  # the columns of the file's first rows

    @property
    def lists_columns(self) -> bool:
        """Whether the spec names the main columns, so that no system prompt or history is looked for."""
        return bool(self.columns and self.columns.named.keys() - OPTIONAL_NAMES.keys())

    def ignores(self, name: str) -> bool:
        return bool(matching_names([*self.ignored], name))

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
) -> tuple[Columns, Formats]:
    """Returns the column for each role, and the format strings, with names as the file spells them."""

    def as_spelt(key: str, name: str) -> str:
        if len(matches := matching_names(names, name)) == 1:
            return matches[0]
        match = next(iter(matches), None) or nearest(name, names)
        fix = f'Did you mean "{match}"?' if match else "Name one of those."
        raise InputError(f'{path}: {config.key}.{key} "{name}", but the columns are {quoted(names)}. {fix}')

    formats = {
        role: tuple(
            (text, as_spelt(f"format.{role} has", name) if name else name)
            for text, name, _, _ in Formatter().parse(string)
        )
        for role, string in (config.format.named if config.format else {}).items()
    }
    roles = {
        role: (first_match([*later], name) or name)
        if role in OPTIONAL_NAMES and not config.is_table and not matching_names(names, name)
        else as_spelt(f"columns.{role} is", name)
        for role, name in (config.columns.named if config.columns else {}).items()
    }
    in_use = {*roles.values(), *(name for pieces in formats.values() for _, name in pieces)}
    in_use |= {name for name in (*names, *later) if config.ignores(name)}
    # "contents" is Gemini's name for messages, and many a table's for text.
    free = [
        name for name in names if name not in in_use and (name in chats or plain_name(name) != "contents")
    ]
    detected = config.dataset_type.detect_columns(free, {*roles, *formats})
    if detected is None:
        raise UnknownColumns(f"{path}: cannot tell which of the columns {quoted(names)} to train on.")
    optional = [role for role in detected if role in OPTIONAL_NAMES]
    roles = {role: name for role, name in detected.items() if role not in OPTIONAL_NAMES} | roles
    if role := config.dataset_type.misfit({*roles, *formats}):
        cause = f"{config.key}.columns.{role} has no place beside the columns {quoted([*detected.values()])}"
        raise InputError(f"{path}: {cause}. Remove it.")
    if not config.lists_columns and "text" not in (*roles, *formats):
        has_text_prompt = "prompt" in (*roles, *formats) and roles.get("prompt") not in chats
        optional += ["system", "history"] if has_text_prompt else ["system"]
    if "messages" in roles or any(roles.get(role) in chats for role in ("prompt", "completion", "chosen")):
        optional.append("tools")
    others = [name for name in (*names, *later) if name not in in_use and name not in roles.values()]
    for role in optional:  # under its usual name if no row so far has it, since a later one may
        name = first_match(others, *OPTIONAL_NAMES[role]) or role
        if role not in formats and name not in in_use and not config.ignores(name):
            roles.setdefault(role, name)
    return Columns(**roles), formats


def quoted(names: list[str]) -> str:
    return ", ".join(json.dumps(name, ensure_ascii=False) for name in names)


def used_columns(columns: Columns, formats: Formats) -> set[str | None]:
    return {*columns.named.values(), *(name for pieces in formats.values() for _, name in pieces)}
