"""The files that a spec names."""

from dataclasses import replace

from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.data.readers import kind_of
from workers.data.sources.files import find_files
from workers.data.sources.first_rows import open_source
from workers.data.sources.hub import fetch_files
from workers.data.sources.source import Source
from workers.errors import InputError
from workers.sections import HUB, Data, Entry

__all__ = ["Source", "files_of", "find_sources"]


def find_sources(data: Data, dataset_type: DatasetType = SUPERVISED) -> list[Source]:
    """Opens the training files, then the evaluation files. Reads only the start of each."""
    sources = []
    for key in ("train", "eval"):
        for number, entry in enumerate(data.entries(key)):
            notes: list[str] = []
            for path in files_of(f"data.{key}", entry, notes):
                source = open_source(path, data, entry, f"data.{key}", dataset_type, notes)
                sources.append(replace(source, entry_number=number, notes=tuple(notes)))
                notes = []
    if data.system and all(source.is_plain_text for source in sources):
        path = sources[0].path
        raise InputError(f"{path} is plain text, which has no place for data.system. Remove that key.")
    return sources


def files_of(key: str, entry: Entry, notes: list[str]) -> list[str]:
    """Lists an entry's files, on this machine's disk or in S3. Those on the Hub are downloaded."""
    files = []
    for path in entry.paths:
        is_on_hub = path.startswith(HUB)
        files += fetch_files(key, path, entry) if is_on_hub else find_files(key, path, notes.append)
    if entry.sheet and (others := [file for file in files if kind_of(file) != ".xlsx"]):
        raise InputError(f"{key}: {others[0]} is not a workbook, so it has no sheet. Remove that key.")
    return files
