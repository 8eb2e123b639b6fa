"""Reads, keys and encodes rows lazily, for a run and for each command that shows, checks or scores them."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from orchestrator.dataprep.prompts import message_hashes, tokens_hash
from orchestrator.dataprep.subsample import Subsample, order_keys, within_limit
from workers.data.formats.conversations import Conversation
from workers.data.readers import Record
from workers.data.readers.written_numbers import to_json
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Encoder, Kept
from workers.errors import InputError
from workers.sections import Data
from workers.storage import hashed

ERROR = "error"  # the drop reason that stands for an `InputError`
_KEYS_AT_ONCE = 1024


class KeyedRecord(NamedTuple):
    source: int  # its index among the job's sources
    row: int  # its index in that source
    key: int  # its place in the training order
    record: Record


def read_source(
    data: Data, number: int, source: Source, sample: Subsample | None = None
) -> Iterator[KeyedRecord]:
    """Yields one file's records in file order, without any that `sample` leaves out."""
    records = source.records()
    for first in count(0, _KEYS_AT_ONCE):
        rows = np.arange(first, first + _KEYS_AT_ONCE)
        keys = order_keys(data, number, rows)
        wanted = sample.has(np.full(len(rows), number), keys) if sample else np.full(len(rows), True)
        for row, key, is_wanted in zip(rows.tolist(), keys.tolist(), wanted.tolist(), strict=True):
            if (record := next(records, None)) is None:
                return
            if is_wanted:
                yield KeyedRecord(number, row, key, record)


def read_sources(data: Data, sources: list[Source], sample: Subsample | None = None) -> Iterator[KeyedRecord]:
    for number, source in enumerate(sources):
        yield from read_source(data, number, source, sample)


def read_within_limit(data: Data, sources: list[Source]) -> tuple[Iterator[KeyedRecord], int]:
    """Returns the records that `data.max_rows` leaves, and the number of the others."""
    if not data.max_rows or all(source.held_out for source in sources):
        return read_sources(data, sources), 0
    sample, over_limit = within_limit(data, sources, [source.count_rows() for source in sources])
    return read_sources(data, sources, sample), over_limit


def blocks(rows: Iterable[KeyedRecord], max_bytes: int, max_rows: int | None) -> Iterator[list[KeyedRecord]]:
    """Gathers records into the portions that processes work on. A block may span many small files."""
    block, size = [], 0
    for keyed in rows:
        block.append(keyed)
        size += len(keyed.record.text)
        if size >= max_bytes or len(block) == max_rows:
            yield block
            block, size = [], 0
    if block:
        yield block


def encode_records(
    encoder: Encoder, sources: list[Source], records: Iterable[KeyedRecord], errors_as_drops: bool = False
) -> Iterator[tuple[KeyedRecord, Kept | Dropped]]:
    for keyed in records:
        try:
            yield keyed, encoder.encode(sources[keyed.source], keyed.record)
        except InputError as error:
            if not errors_as_drops:
                raise
            yield keyed, Dropped(ERROR, str(error))


def error_at(encoder: Encoder, source: Source, keyed: KeyedRecord, drop: Dropped) -> str | None:
    """Returns the error with which a run would stop at this dropped row, if it would."""
    if (encoder.data.overlong if drop.reason == "overlong" else encoder.data.bad_rows) == "error":
        try:
            encoder.encode(source, keyed.record)
        except InputError as error:
            return str(error)
    return None


def index_entry(keyed: KeyedRecord, result: Kept | Dropped) -> dict[str, Any]:
    """Returns what `RowCounts` needs to know of a row."""
    entry: dict[str, Any] = {"source": keyed.source, "row": keyed.row, "key": keyed.key}
    if isinstance(result, Dropped):
        return entry | {"status": result.reason, "detail": result.detail, "longest": result.length}
    sequences, messages = result.example.sequences, message_hashes(result)
    images = [image.name for sequence in sequences for image in sequence.images]
    unit, _, place = keyed.record.place.rpartition(" ")
    if isinstance(chat := result.content, Conversation):
        entry["system"] = chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else ""
        entry["tools"] = to_json(chat.tools) if chat.tools else ""
        entry["label"] = chat.written_label
    return entry | {
        "status": "truncated" if result.truncated else "kept",
        "unit": unit,
        "place": int(place),
        "longest": max(map(len, sequences)),
        "is_unscored": int(result.truncated and not result.is_answerable),
        "opening": result.group,
        "messages": messages,
        "turns": len(messages),
        "cells": hashed(keyed.record.text, images),  # which another system prompt or data.format leaves alone
        "content": tokens_hash((sequence.ids for sequence in sequences), images),
    }
