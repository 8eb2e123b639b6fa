"""The files that a spec names."""

import os
import re
from dataclasses import replace

from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.data.readers import kind_of
from workers.data.sources.copies import held_out_among
from workers.data.sources.files import Note, find_files, listed
from workers.data.sources.first_rows import open_source
from workers.data.sources.hub import Commits, Files, fetch_files
from workers.data.sources.source import Source
from workers.errors import InputError
from workers.sections import HUB, Columns, Data, Entry

__all__ = ["Commits", "Source", "commits_of", "files_of", "find_sources", "list_sources"]

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_NOT_TRAIN = re.compile(r"(?<![a-z])(val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE)


def find_sources(data: Data, dataset_type: DatasetType = SUPERVISED) -> list[Source]:
    """Opens the training files, then the evaluation files. Reads only the start of each."""
    sources = []
    for file in list_sources(data):
        assert file.entry
        key, notes = "data.eval" if file.held_out else "data.train", list(file.notes)
        source = open_source(file.path, data, file.entry, key, dataset_type, notes)
        from_hub = replace(source, labels=file.labels, commits=file.commits)
        sources.append(replace(from_hub, entry_number=file.entry_number, notes=tuple(notes)))
    if data.system and all(source.is_plain_text for source in sources):
        path = sources[0].path
        raise InputError(f"{path} is plain text, which has no place for data.system. Remove that key.")
    return sources


def list_sources(data: Data) -> list[Source]:
    """Lists the training files, without any of `data.eval`, and then those. Their columns are not chosen."""
    notes: list[str] = []
    sources: list[Source] = []
    for split in ("train", "eval"):
        for number, entry in enumerate(data.entries(split)):
            blank = Source("", Columns(), held_out=split == "eval", entry=entry, entry_number=number)
            commits = commits_of(sources)  # so that all splits of a data set are of one commit
            for path in entry.paths:
                found = _find(f"data.{split}", path, entry, notes.append, commits)
                commits |= found.commits
                own = replace(blank, labels=found.labels, commits=found.commits)
                sources += [replace(own, path=file) for file in found.paths]
    held_out = [source for source in sources if source.held_out]
    train = _without(held_out, [source for source in sources if not source.held_out], notes.append)
    _note_other_splits(train, notes.append)
    first, *others = *train, *held_out
    return [replace(first, notes=tuple(notes)), *others]


def commits_of(sources: list[Source]) -> Commits:
    return {name: commit for source in sources for name, commit in source.commits.items()}


def files_of(key: str, entry: Entry, notes: list[str]) -> list[str]:
    """Lists an entry's files, on this machine's disk or in S3. Those on the Hub are downloaded."""
    return [file for path in entry.paths for file in _find(key, path, entry, notes.append, {}).paths]


def _find(key: str, path: str, entry: Entry, note: Note, commits: Commits) -> Files:
    is_on_hub = path.startswith(HUB)
    found = fetch_files(key, path, entry, note, commits) if is_on_hub else Files(find_files(key, path, note))
    if entry.sheet and (others := [file for file in found.paths if kind_of(file) != ".xlsx"]):
        raise InputError(f"{key}: {others[0]} is not a workbook, so it has no sheet. Remove that key.")
    return found


def _without(held_out: list[Source], train: list[Source], note: Note) -> list[Source]:
    """Takes the held-out files out of the training files."""
    pairs = list(zip(train, held_out_among(train, held_out), strict=True))
    kept, taken = ([source for source, is_held_out in pairs if is_held_out == side] for side in (False, True))
    entries = {source.entry_number for source in kept}
    for source in taken:
        if not kept or (source.share and source.entry_number not in entries):
            what = "an entry with a share has" if kept else "it has"
            fix = "Name other files in one of them, or remove data.eval to hold out some of the rows"
            raise InputError(
                f"data.train: {what} only files of data.eval, such as {source.path}, "
                f"and those are never trained on. {fix}."
            )
    if taken:
        note(f"data.train is read without {listed([source.path for source in taken])}, which data.eval has.")
    return kept


def _note_other_splits(train: list[Source], note: Note) -> None:
    """Points out a test file that is trained on only for lying beside the training file."""
    found = [source.path for source in train if source.entry and source.path not in source.entry.paths]
    folder = os.path.commonprefix(found).rpartition("/")[0]  # noqa: RUF071
    names = [path.removeprefix(f"{folder}/") for path in found]
    ours = [name for name in names if _TRAIN.search(name)]
    if ours and (others := [name for name in names if _NOT_TRAIN.search(name) and not _TRAIN.search(name)]):
        fix = "To hold that one out, name it in data.eval"
        note(f"data.train has both {ours[0]} and {others[0]} of {folder}. {fix}.")
