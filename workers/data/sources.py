"""Finds the data files that a spec names, and which columns of each to use."""

import glob
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from workers.data.example import BadRow
from workers.data.readers import READERS, read
from workers.data.shapes import choose_columns
from workers.errors import InputError, first_line, nearest
from workers.s3 import SCHEME
from workers.spec import Columns, Data
from workers.storage import Folder, exists, info, is_folder, is_remote


@dataclass(frozen=True)
class Source:
    path: str
    columns: Columns
    unused: tuple[str, ...]  # the first row's other columns
    held_out: bool  # named by data.eval

    @property
    def size(self) -> int:
        return int(info(self.path).size)


def find_sources(data: Data) -> list[Source]:
    """The training files, then the evaluation files. Reads only the start of each."""
    train, held_out = find_files("data.train", data.train), find_files("data.eval", data.eval)
    return [_source(path, data, False) for path in train] + [_source(path, data, True) for path in held_out]


def _source(path: str, data: Data, held_out: bool) -> Source:
    complaint = ""
    for record in read(path):
        try:
            names = list(record.parse())
        except BadRow as bad:
            complaint = complaint or f"{path} {record.place}: {bad.cause}. {bad.fix}."
            continue
        try:
            columns = choose_columns(path, names, data)
        except InputError as error:
            raise InputError(complaint) if complaint and data.bad_rows == "error" else error from None
        unused = tuple(name for name in names if name not in columns.named.values())
        return Source(path, columns, unused, held_out)
    raise InputError(complaint or f"{path} has no rows. Add some, or take the file out of the spec.")


def find_files(key: str, patterns: str | list[str] | None) -> list[str]:
    """The files that a spec key names: each pattern is a file, a folder or a glob."""
    listed = [patterns] if isinstance(patterns, str) else patterns or []
    try:
        return [file for pattern in listed for file in _expand(key, pattern)]
    except OSError as error:
        raise InputError(f"{key} cannot be read ({first_line(error)}). Check the path.") from None


def _expand(key: str, path: str) -> list[str]:
    kinds, place = ", ".join(READERS), Folder(path)
    if is_folder(path):
        files = [place.file(name) for name in place.names() if _is_data(name) and name[0] not in "._"]
        if not files:
            raise InputError(f"{key}: the folder {path} has no data file. Add one of: {kinds}.")
        return files
    files = [path] if exists(path) else sorted(_matches(path), key=lambda file: file.split("/"))
    if not files:
        match = nearest(place.name, place.parent.names() if is_folder(place.parent.path) else [])
        fix = "Check the name." if is_remote(path) else "A path in a spec file is relative to that file."
        raise InputError(f"{key}: {path} does not exist. {f'Did you mean {match}?' if match else fix}")
    for file in files:
        if not _is_data(file):
            raise InputError(
                f"{key}: {file} is not a known kind of data file. Convert it to one of: {kinds}."
            )
    return files


def _is_data(name: str) -> bool:
    return Path(name).suffix.lower() in READERS


def _matches(pattern: str) -> list[str]:
    if not glob.has_magic(pattern):
        return []
    if not is_remote(pattern):
        return glob.glob(pattern, recursive=True)  # noqa: PTH207
    parts = pattern.removeprefix(SCHEME).split("/")
    fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), parts[:-1]))
    files = (entry.path for entry in Folder(SCHEME + fixed).entries(recursive=True) if entry.is_file)
    return [SCHEME + file for file in files if _fits(file.split("/"), parts)]


def _fits(names: list[str], parts: list[str]) -> bool:
    """As `glob` has it: ** stands for any number of folders, and no wildcard for a leading dot."""
    if not (names and parts):
        return names == parts
    visible = not names[0].startswith(".") or parts[0].startswith(".")
    if parts[0] == "**":
        return _fits(names, parts[1:]) or (visible and (names[1:] == parts[1:] or _fits(names[1:], parts)))
    return visible and fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:])
