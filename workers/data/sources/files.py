"""The data files that a path stands for: itself, a folder's, or a glob's, on a disk or in S3."""

import glob
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import takewhile

from workers.data.readers import READERS, kind_of
from workers.errors import InputError, first_line, nearest
from workers.storage import Folder, exists, is_folder, is_remote
from workers.storage.s3 import SCHEME

KINDS = ", ".join(READERS)
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|notice)(\.\w+)?\.txt$", re.IGNORECASE)
_SIDE_KINDS = (".txt", ".xlsx")  # beside other data, these are usually notes, or what it was exported from
# The words in a file's path that put it in a split.
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def find_files(key: str, path: str, note: Callable[[str], None] = lambda _: None) -> list[str]:
    try:
        return _in_folder(key, Folder(path), note) if is_folder(path) else _named(key, path)
    except OSError as error:
        raise InputError(f"{key} cannot be read ({first_line(error)}). Check the path.") from None


def data_among(names: list[str]) -> tuple[list[str], list[str]]:
    """Returns the files that a folder stands for, and those of a known kind that it leaves out."""
    known = [name for name in names if kind_of(name) and not _NOT_DATA.match(name.rpartition("/")[2])]
    main = [name for name in known if kind_of(name) not in _SIDE_KINDS]
    chosen = main or [name for name in known if kind_of(name) != ".txt"] or known
    return chosen, sorted(set(known) - set(chosen))


def by_split(names: list[str], folder: str = "") -> dict[str, list[str]]:
    """Groups files by the split that their path below the folder names."""
    words = {name: set(re.split(r"[-._ /\d]+", name.removeprefix(folder))) for name in names}
    splits = {split: [name for name in names if words[name] & set(own)] for split, own in _SPLITS.items()}
    return {split: files for split, files in splits.items() if files}


def _in_folder(key: str, folder: Folder, note: Callable[[str], None]) -> list[str]:
    chosen, left = data_among(folder.names())
    if not chosen:
        raise InputError(f"{key}: the folder {folder.path} has no data file. Add one of: {KINDS}.")
    if left:
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
        note(f"{folder.path} is read without {', '.join(left[:3])}{more}. List a file in {key} to add it.")
    if len(splits := by_split(chosen)) > 1 and "train" in splits:
        ours, other = (files[0] for files in list(splits.values())[:2])
        note(f"{key} has both {ours} and {other} of {folder.path}. To keep them apart, name the files.")
    return [folder.file(name) for name in chosen]


def _named(key: str, path: str) -> list[str]:
    files = [path] if exists(path) else sorted(_matches(path), key=lambda file: file.split("/"))
    if not files:
        place = Folder(path)
        match = nearest(place.name, place.parent.names() if is_folder(place.parent.path) else [])
        fix = "Check the name." if is_remote(path) else "A path in a spec file is relative to that file."
        raise InputError(f"{key}: {path} does not exist. {f'Did you mean {match}?' if match else fix}")
    if unknown := [file for file in files if not kind_of(file)]:
        fix = f"Convert it to one of: {KINDS}"
        raise InputError(f"{key}: {unknown[0]} is not a known kind of data file. {fix}.")
    return files


def _matches(pattern: str) -> list[str]:
    if not glob.has_magic(pattern):
        return []
    if not is_remote(pattern):
        return glob.glob(pattern, recursive=True)  # noqa: PTH207
    parts = pattern.removeprefix(SCHEME).split("/")
    fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), parts[:-1]))
    files = (entry.path for entry in Folder(SCHEME + fixed).entries(recursive=True) if entry.is_file)
    return [SCHEME + file for file in files if fits(file.split("/"), parts)]


def fits(names: list[str], parts: list[str]) -> bool:
    """Matches as `glob` does: ** is any number of folders, and no wildcard matches a leading dot."""
    if not (names and parts):
        return names == parts
    visible = not names[0].startswith(".") or parts[0].startswith(".")
    if parts[0] == "**":
        return fits(names, parts[1:]) or (visible and (names[1:] == parts[1:] or fits(names[1:], parts)))
    return visible and fnmatchcase(names[0], parts[0]) and fits(names[1:], parts[1:])
