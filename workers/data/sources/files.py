"""The data files that a path stands for: itself, a folder's, or a glob's, on a disk or in S3."""

import glob
import re
from collections.abc import Callable
from itertools import takewhile

from fsspec.utils import glob_translate

from workers.data.readers import READERS, kind_of
from workers.data.sources.copies import other_formats
from workers.errors import InputError, first_line, nearest
from workers.storage import Folder, exists, is_folder, is_remote
from workers.storage.s3 import SCHEME

Note = Callable[[str], None]

KINDS = ", ".join(READERS)
# Hidden files, markers such as _SUCCESS, Office's lock files, and notes, code, images and checksums.
_NOT_DATA = re.compile(
    r"\.|__|_[^.]*$|~\$|(readme|licen[cs]e|notice)((\.\w+)?\.txt)?$"
    r"|.*\.(md|py|ipynb|sh|ya?ml|toml|jinja|log|md5|sha\d+|png|jpe?g|webp|gif|bmp|tiff?)$",
    re.IGNORECASE,
)
_SIDE_KINDS = (".txt", ".xlsx")  # beside other data, these are usually notes, or what it was exported from
_MOST_NAMED = 3


def find_files(key: str, path: str, note: Note = lambda _: None) -> list[str]:
    """Lists the files, and tells `note` of those that are left out and may hold rows."""
    try:
        files = _in_folder(key, Folder(path), note) if is_folder(path) else _named(key, path, note)
    except OSError as error:
        raise InputError(f"{key} cannot be read ({first_line(error)}). Check the path.") from None
    return without_copies(path, files, note)


def without_copies(path: str, files: list[str], note: Note) -> list[str]:
    """Keeps one format of each table among the files that a path stands for."""
    if copies := other_formats(files):
        names = sorted(file.rpartition("/")[2] for file in copies)
        note(f"{path} is read without {listed(names)}: it has the same table in another format.")
    return [file for file in files if file not in copies]


def may_be_data(path: str) -> bool:
    return not _NOT_DATA.match(path.rpartition("/")[2])


def data_among(names: list[str]) -> list[str]:
    """Returns the files that a folder of them stands for."""
    known = [name for name in names if kind_of(name) and may_be_data(name) and not _is_set_aside(name)]
    main = [name for name in known if kind_of(name) not in _SIDE_KINDS]
    return main or [name for name in known if kind_of(name) != ".txt"] or known


def _is_set_aside(name: str) -> bool:
    """Spark and Arrow take a file whose name starts with an underscore for no part of the data."""
    return name.rpartition("/")[2].startswith("_")


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def note_left_out(key: str, path: str, names: list[str], note: Note) -> None:
    """Names the files and the folders, which end in a slash, that a path is read without."""
    folders = [name for name in names if name.endswith("/")]
    readable = [name for name in names if kind_of(name) and name not in folders]
    others = sorted(set(names) - {*folders, *readable})
    for left, fix in (
        (readable, f"List a file in {key} to add it"),
        (folders, f"List a folder in {key} to add it, or write a glob with **"),
        (others, f"To add a file, convert it to one of: {KINDS}"),
    ):
        if left:
            note(f"{path} is read without {listed(left)}. {fix}.")


def _in_folder(key: str, folder: Folder, note: Note) -> list[str]:
    inner = {entry.base_name for entry in folder.entries() if not entry.is_file}
    names = [name for name in folder.names() if name not in inner]
    chosen = data_among(names)
    left = sorted(filter(may_be_data, set(names) - set(chosen)))
    left += [f"{name}/" for name in sorted(inner) if _may_hold_data(folder / name)]
    if not chosen:
        found = f", only {listed(left)}" if left else ""
        fix = "Name a folder in it, write a glob with **, or add" if inner else "Add"
        raise InputError(f"{key}: the folder {folder.path} has no data file{found}. {fix} one of: {KINDS}.")
    note_left_out(key, folder.path, left, note)
    return [folder.file(name) for name in chosen]


def _may_hold_data(folder: Folder, depth: int = 3) -> bool:
    """Looks a few levels down, since links may lead in a circle."""
    try:
        return may_be_data(folder.name) and any(
            may_be_data(entry.base_name)
            if entry.is_file or not depth
            else _may_hold_data(folder / entry.base_name, depth - 1)
            for entry in folder.entries()
        )
    except OSError:  # such as someone else's folder
        return True


def _named(key: str, path: str, note: Note) -> list[str]:
    files, folders = ([path], []) if exists(path) else _matches(path)
    if folders and not files:
        raise InputError(f"{key}: {path} matches only folders, such as {folders[0]}. Add /* to it.")
    if not files:
        place = Folder(path)
        match = nearest(place.name, place.parent.names() if is_folder(place.parent.path) else [])
        fix = "Check the name." if is_remote(path) else "A path in a spec file is relative to that file."
        raise InputError(f"{key}: {path} does not exist. {f'Did you mean {match}?' if match else fix}")
    if unknown := [file for file in files if not kind_of(file)]:
        fix = f"Convert it to one of: {KINDS}"
        raise InputError(f"{key}: {unknown[0]} is not a known kind of data file. {fix}.")
    if not path.endswith(("**", "**/*")):  # which match the folders' files too
        left = [folder for folder in map(Folder, folders) if _may_hold_data(folder)]
        note_left_out(key, path, [f"{folder.name}/" for folder in left], note)
    return sorted(files, key=lambda file: file.split("/"))


def _matches(pattern: str) -> tuple[list[str], list[str]]:
    """Returns the files and the folders that a glob matches. No wildcard matches a hidden one."""
    if not glob.has_magic(pattern):
        return [], []
    if is_remote(pattern):
        parts = pattern.removeprefix(SCHEME).split("/")
        fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), parts[:-1]))
        regex = re.compile(glob_translate("/".join(parts)))
        found = {
            SCHEME + entry.path: entry.is_file
            for entry in Folder(SCHEME + fixed).entries(recursive=True)
            if regex.match(entry.path) and entry.path.count("/.") == pattern.count("/.")
        }
    else:  # fsspec would not follow a link to a folder
        found = {path: not is_folder(path) for path in glob.glob(pattern, recursive=True)}  # noqa: PTH207
    return [path for path in found if found[path]], sorted(path for path in found if not found[path])
