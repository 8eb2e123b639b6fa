"""Finds the data files that a spec names, and which columns of each to use."""

import glob
from dataclasses import dataclass
from pathlib import Path

from workers.data.example import BadRow
from workers.data.readers import READERS, read
from workers.data.shapes import choose_columns
from workers.errors import InputError, nearest
from workers.spec import Columns, Data


@dataclass(frozen=True)
class Source:
    path: str
    columns: Columns
    unused: tuple[str, ...]  # the first row's other columns
    held_out: bool  # named by data.eval


def find_sources(data: Data) -> list[Source]:
    """The training files, then the evaluation files. Reads only the start of each."""
    train, held_out = _find_files("data.train", data.train), _find_files("data.eval", data.eval)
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


def _find_files(key: str, patterns: str | list[str] | None) -> list[str]:
    """The files that a spec key names: each pattern is a file, a folder or a glob."""
    listed = [patterns] if isinstance(patterns, str) else patterns or []
    return [str(file) for pattern in listed for file in _expand(key, Path(pattern))]


def _expand(key: str, path: Path) -> list[Path]:
    kinds = ", ".join(READERS)
    if path.is_dir():
        files = sorted(f for f in path.iterdir() if f.suffix.lower() in READERS and f.name[0] not in "._")
        if not files:
            raise InputError(f"{key}: the folder {path} has no data file. Add one of: {kinds}.")
        return files
    files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not files:
        match = nearest(path.name, (sibling.name for sibling in path.parent.glob("*")))
        fix = f"Did you mean {match}?" if match else "A path in a spec file is relative to that file."
        raise InputError(f"{key}: {path} does not exist. {fix}")
    for file in files:
        if file.suffix.lower() not in READERS:
            raise InputError(
                f"{key}: {file} is not a known kind of data file. Convert it to one of: {kinds}."
            )
    return files
