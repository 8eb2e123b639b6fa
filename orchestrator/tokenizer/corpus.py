"""Turns data files into the sentences that SentencePiece learns from."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from orchestrator.tokenizer.config import TokenizerConfig
from workers.data.example import BadRow
from workers.data.formats.columns import UnknownColumns
from workers.data.formats.conversations import read_row
from workers.data.formats.image_cells import SLOT
from workers.data.readers.record import REPEATED_HEADER
from workers.data.sources import Source, files_of, find_sources
from workers.errors import InputError
from workers.sections import Columns, Data, Entry

SENTENCE_CHARACTERS = 1024
_SAMPLE_ROWS = 500
_SAMPLE_CHARACTERS = 2000  # of each
_HARMLESS = ("empty", "no_reply", REPEATED_HEADER)  # rows that are counted and passed over
_UNLEARNABLE = re.compile("[\0\u2585]")  # the trainer skips any sentence with the second, its own mark
_LAST_WORD = re.compile(r"(?s).*[^ ](?= )")


@dataclass(frozen=True)
class CorpusSummary:
    rows: int
    unused: int
    dropped: dict[str, int]
    characters: int
    notes: list[str]


class _Reservoir:
    """A uniform sample of a stream that is never held whole (reservoir sampling)."""

    def __init__(self, size: int, seed: int) -> None:
        self.kept: list[list[str]] = []
        self.seen = 0
        self._size, self._random = size, random.Random(seed)

    def offer(self, row: list[str]) -> None:
        self.seen += 1
        if len(self.kept) < self._size:
            self.kept.append(row)
        elif (place := self._random.randrange(self.seen)) < self._size:
            self.kept[place] = row


def write_corpus(config: TokenizerConfig, file: IO[str]) -> tuple[CorpusSummary, list[str]]:
    """Writes sentences as JSON lines, as they may hold line ends. Returns a summary and sample texts."""
    notes: list[str] = []
    dropped: Counter[str] = Counter()
    paths = files_of("data", Entry(path=config.data), notes)
    sources = [_source(path, config.column, config.encoding) for path in paths]
    rows: Iterator[list[str]] = (row for source in sources for row in _rows(source, dropped))
    unused = 0
    if config.max_rows:
        chosen = _Reservoir(config.max_rows, config.seed)
        for row in rows:
            chosen.offer(row)
        rows = iter(chosen.kept)
        unused = chosen.seen - len(chosen.kept)

    sample = _Reservoir(_SAMPLE_ROWS, seed=0)
    characters, has_text = 0, False
    for row in rows:
        sample.offer([text[: _SAMPLE_CHARACTERS // len(row) + 1] for text in row])
        for text in row:
            characters += len(text)
            for sentence in _sentences(text, config):
                has_text = has_text or not sentence.isspace()
                print(json.dumps(sentence, ensure_ascii=False), file=file)
    if not has_text:
        raise InputError(f"{', '.join(config.data)}: no row has text. Add some, or name another column.")
    notes += [note for source in sources for note in source.notes]
    if others := dict.fromkeys(name for source in sources for name in source.unused):
        notes.append(f"Columns that are not read: {', '.join(others)}.")
    texts = [text for row in sample.kept for text in row]
    return CorpusSummary(sample.seen, unused, dict(dropped), characters, notes), texts


def _source(path: str, column: str | None, encoding: str | None) -> Source:
    """Opens a file. Unlike a job, it takes a `text` column that has others beside it, as no label is lost."""
    if not column:
        with suppress(InputError):
            return find_sources(Data(train=path, columns=Columns(text="text"), encoding=encoding))[0]
    try:
        columns = Columns(text=column) if column else None
        return find_sources(Data(train=path, columns=columns, encoding=encoding))[0]
    except UnknownColumns as error:
        found = ", ".join(json.dumps(name, ensure_ascii=False) for name in error.names)
        fault = f"cannot tell which of the columns {found} has the text"
        raise InputError(f"{path}: {fault}. Name it with --column.") from None


def _rows(source: Source, dropped: Counter[str]) -> Iterator[list[str]]:
    for record in source.records():
        try:
            row = read_row(record.parse(), source.columns, source.formats, None)
        except BadRow as bad:
            if bad.reason not in _HARMLESS:
                raise InputError(f"{source.path} {record.place}: {bad.cause}. {bad.fix}.") from None
            dropped[bad.reason] += 1
        else:
            if isinstance(row, str):
                texts = [row]
            else:
                texts = [part for message in row.messages for part in message["content"].split(SLOT)]
            yield [text for text in texts if text]


def _sentences(text: str, config: TokenizerConfig) -> Iterator[str]:
    """Splits a text into short sentences, before a space if it can, since no piece reaches across one."""
    for between in config.split_at_special_tokens(text):
        for part in _UNLEARNABLE.split(between):
            start = 0
            while start < len(part):
                end = start + SENTENCE_CHARACTERS
                if end < len(part) and (words := _LAST_WORD.match(part, start, end)):
                    end = words.end()
                yield part[start:end]
                start = end
