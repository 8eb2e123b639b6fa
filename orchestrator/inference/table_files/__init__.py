"""Writes rows to a new file, in the format that its name ends with. No writer holds all the rows."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.inference.table_files.cells import ABSENT
from orchestrator.inference.table_files.parquet import write_parquet
from orchestrator.inference.table_files.text import write_delimited, write_json
from orchestrator.inference.table_files.workbook import write_workbook
from orchestrator.run_folder.folder import expanded
from workers.errors import InputError, StoreError, first_line
from workers.storage import PARTIAL

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")


def check_output(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path, if `write_rows` could make that file now."""
    given, target = os.fspath(path), expanded(path).absolute()
    if "://" in given:
        raise InputError(f"--output {given} is a URL. Name a file on this machine.")
    if target.suffix.lower() not in SUFFIXES or given.endswith("/"):
        raise InputError(f'--output "{given}" names no format. End it with one of: {", ".join(SUFFIXES)}.')
    try:
        with suppress(FileNotFoundError):
            target.lstat()
            raise _exists(given)
        tempfile.TemporaryFile(dir=next(filter(os.path.lexists, target.parents))).close()
    except OSError as error:
        raise InputError(f"{given} cannot be written ({error.strerror}). Name another place.") from None
    return target


def write_rows(
    path: str | os.PathLike[str],
    names: Sequence[str],
    rows: Iterable[Mapping[str, Any] | Sequence[Any]],
    *,
    separator: str = ",",
    scratch: Path | None = None,
) -> list[str]:
    """Writes a file that appears whole or not at all. Returns a note for each kind of change to its cells.

    A row has its cells by name, or in the order of `names`. `separator` is for a .csv file.
    `scratch` is as for `new_file`.
    """
    target = check_output(path)
    table = ([row.get(name, ABSENT) for name in names] if isinstance(row, Mapping) else row for row in rows)
    with new_file(target, scratch) as partial:
        match suffix := target.suffix.lower():
            case ".csv" | ".tsv":
                return write_delimited(partial, names, table, "\t" if suffix == ".tsv" else separator)
            case ".xlsx":
                return write_workbook(partial, names, table)
            case ".parquet":
                return write_parquet(partial, names, table)
        write_json(partial, names, table, as_array=suffix == ".json")
        return []


@contextmanager
def new_file(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a path to write, which becomes `target` unless that name has been taken meanwhile.

    It is beside the target, or in `scratch`, a folder on the same disk.
    """
    partial = (scratch or target.parent) / (PARTIAL + uuid.uuid4().hex)
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            _link(partial, target)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Reports a full or failing disk as one of our errors."""
    try:
        yield
    except OSError as error:
        cause = f"{target} cannot be written ({error.strerror or first_line(error)})"
        raise StoreError(f"{cause}. Check its folder and disk, and run the same command.") from None


def _link(partial: Path, target: Path) -> None:
    """Renaming would replace a file of that name."""
    try:
        target.hardlink_to(partial)
    except OSError:  # the name is taken, or the disk has no links, as with FAT
        try:
            target.touch(exist_ok=False)
        except FileExistsError:
            raise _exists(target) from None
        partial.replace(target)


def _exists(path: str | Path) -> InputError:
    return InputError(f"{path} exists already, and is never replaced. Move it, or name another file.")
