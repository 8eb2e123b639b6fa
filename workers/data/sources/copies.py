"""Tells when two names stand for the same rows, so that none is read twice, or both trained on and scored."""

from collections import defaultdict
from contextlib import suppress
from functools import cache

from workers.data.example import BadRow
from workers.data.readers import kind_of, read
from workers.data.sources.source import Source
from workers.errors import InputError
from workers.storage import file_digest, info

_PREFERRED = (".parquet", ".jsonl", ".json", ".csv")  # of one table's formats, in the order of `datasets`


def other_formats(files: list[str]) -> set[str]:
    """Finds the files that repeat another's table, as rows.csv and rows.jsonl.zst may that of rows.jsonl."""
    kept: dict[str, list[str]] = defaultdict(list)
    repeats = set()
    for file in sorted(files, key=_preference):
        if any(_begin_alike(file, other) for other in kept[_stem(file)]):
            repeats.add(file)
        else:
            kept[_stem(file)].append(file)
    return repeats


def held_out_among(train: list[Source], held_out: list[Source]) -> list[bool]:
    """Tells which training files are held-out ones: by any path or link, as a copy or in another format."""
    if not held_out:
        return [False] * len(train)
    by_size, by_stem, digest = defaultdict(list), defaultdict(list), cache(file_digest)
    for source in held_out:
        by_size[info(source.path).size].append(source)
        by_stem[_stem(_name(source.path))].append(source.path)

    def is_held_out(source: Source) -> bool:
        path = source.path
        with suppress(OSError):  # which is reported when the file is opened
            for other in by_size[info(path).size]:
                if _may_share_a_sheet(source, other) and digest(path) == digest(other.path):
                    return True
        namesakes = (other for other in by_stem[_stem(_name(path))] if _name(other) != _name(path))
        return any(_begin_alike(path, other) for other in namesakes)

    return [is_held_out(source) for source in train]


def _may_share_a_sheet(one: Source, other: Source) -> bool:
    """An entry that names no sheet reads the only one that has the columns."""
    return not (one.sheet and other.sheet) or one.sheet.casefold() == other.sheet.casefold()


def _preference(file: str) -> tuple[int, int]:
    kind = kind_of(file)
    return _PREFERRED.index(kind) if kind in _PREFERRED else len(_PREFERRED), len(file)


def _name(file: str) -> str:
    return file.rpartition("/")[2]


def _stem(file: str) -> str:
    return file[: file.lower().rindex(kind_of(file) or "")]


def _begin_alike(one: str, other: str) -> bool:
    """Compares the texts of the first rows. One may have more, since in a CSV file numbers are text too."""
    fewer, more = sorted(map(_first_texts, (one, other)), key=len)
    return bool(fewer) and fewer <= more


def _first_texts(file: str) -> set[str]:
    with suppress(InputError, BadRow):  # which are reported when the file is opened
        for record in read(file):
            return _texts(record.parse())
    return set()


def _texts(value: object) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(*map(_texts, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, str) and value else set()
