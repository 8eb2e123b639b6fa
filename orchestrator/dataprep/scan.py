"""One pass over all rows without Ray, for `check`. It keeps a few numbers for each, and some examples."""

import heapq
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, count, islice
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.cores import map_on_all_cores
from orchestrator.dataprep.meter import Meter, Report, unreported
from orchestrator.dataprep.overlong import overlong_refusal
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts, index_table
from orchestrator.dataprep.rows import (
    KeyedRecord,
    blocks,
    encode_records,
    error_at,
    index_entry,
    read_within_limit,
)
from orchestrator.dataprep.split import History
from orchestrator.text import counted
from workers.data.example import Example, TokenSequence
from workers.data.shards.blocks import join_into_blocks
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Encoder, Kept
from workers.errors import InputError

if TYPE_CHECKING:
    from orchestrator.dataprep.inputs import Inputs

_EXAMPLES = 1024
_IMAGE_SEQUENCES = 8
_PLACES = 5
_BLOCK_BYTES, _BLOCK_ROWS, _BLOCK_IMAGE_ROWS = 2**18, 512, 32  # of the rows that a process gets at once
_MEASURES = ("tokens", "trained", "images")

FindMarker = Callable[[Kept], str | None]


@dataclass
class _Findings:
    """What one block of rows adds to a scan."""

    index: pa.Table = None
    lengths: list[int] = field(default_factory=list)
    examples: list[tuple[int, Example]] = field(default_factory=list)  # each with its key
    image_sequences: list[TokenSequence] = field(default_factory=list)
    drops: list[tuple[str, str]] = field(default_factory=list)  # reason and place
    markers: list[tuple[str, str]] = field(default_factory=list)  # each with its place
    error: str | None = None


class Scan:
    """Counts as a run would, but goes on past a bad row.

    `find_marker` gets each kept row, in any process. `on_marker` gets its finds and their places, here.
    """

    def __init__(
        self,
        inputs: "Inputs",
        sources: list[Source],
        find_marker: FindMarker,
        on_marker: Callable[[str, str], None] = lambda *_: None,
        history: History | None = None,
        report: Report = unreported,
    ) -> None:
        self._data, self.encoder, self._sources = inputs.spec.data, inputs.encoder, sources
        self._earliest: list[tuple[int, int, Example]] = []  # a heap, by negated key
        self._ties = count()
        self.rows = RowCounts(*SPLIT_COLUMNS, *_MEASURES)
        self.lengths = array("q")  # before any truncation, and of overlong rows too
        self.image_sequences: list[TokenSequence] = []  # the first few that have images, with their bytes
        self.dropped_at: dict[str, list[str]] = defaultdict(list)  # the first few places for each reason
        self.error: str | None = None  # that would stop a run
        try:
            over_limit = self._read(find_marker, on_marker, Meter(report))
            self.error = self.error or overlong_refusal(self.rows, self.encoder, sources)
            self._split(over_limit, history)
        except InputError as error:
            raise InputError(self.error) if self.error else error from None

    @property
    def examples(self) -> list[Example]:
        """The first examples in the training order."""
        keys, _, examples = zip(*sorted(self._earliest, reverse=True), strict=True)
        trained = list(compress(examples, np.isin(np.negative(keys), self.rows["key"][self.train])))
        if length := self.encoder.block_length:
            return list(islice(join_into_blocks(trained or examples, length), _EXAMPLES))
        return trained or list(examples)

    def train_total(self, column: str) -> int:
        return int(self.rows[column][self.train].sum())

    def place(self, kept_row: int) -> str:
        return self.rows.place(kept_row, self._sources)

    def _read(self, find_marker: FindMarker, on_marker: Callable[[str, str], None], meter: Meter) -> int:
        """Returns the number of rows beyond `data.max_rows`."""
        records, over_limit = read_within_limit(self._data, self._sources)
        broken: list[InputError] = []

        def readable() -> Iterator[KeyedRecord]:
            try:
                yield from records
            except InputError as error:  # a bad row before it comes first
                broken.append(error)

        most_rows = _BLOCK_IMAGE_ROWS if self.encoder.image_processor else _BLOCK_ROWS
        tasks = ((block, self._last_wanted_key) for block in blocks(readable(), _BLOCK_BYTES, most_rows))
        scan_block = partial(_scan_block, self.encoder, self.encoder.lenient(), self._sources, find_marker)
        for found in map_on_all_cores(scan_block, tasks):
            if rows := self.rows.statuses.total():  # so that a single block reports nothing, however slow
                file = f", in file {found.index['source'][0].as_py() + 1:,} of {len(self._sources):,}"
                meter(f"Checked {counted(rows, 'row')}{file if len(self._sources) > 1 else ''}")
            self._add(found)
            for marker, place in found.markers:
                on_marker(marker, place)
        if broken:
            raise broken[0]
        return over_limit

    @property
    def _last_wanted_key(self) -> int:
        return -self._earliest[0][0] if len(self._earliest) == _EXAMPLES else sys.maxsize

    def _add(self, found: _Findings) -> None:
        self.rows.add_table(found.index)
        self.lengths.extend(found.lengths)
        self.image_sequences = (self.image_sequences + found.image_sequences)[:_IMAGE_SEQUENCES]
        self.error = self.error or found.error
        for key, example in found.examples:
            push = heapq.heappushpop if len(self._earliest) == _EXAMPLES else heapq.heappush
            push(self._earliest, (-key, next(self._ties), example))
        for reason, place in found.drops:
            if len(self.dropped_at[reason]) < _PLACES:
                self.dropped_at[reason].append(place)

    def _split(self, over_limit: int, history: History | None) -> None:
        length = self.encoder.block_length
        split = self.rows.split(self._data, self._sources, over_limit, length, history)
        self.summary, self.train, self.eval = split.summary, split.train, split.evaluated
        self.overlap, self.notes, self.trained = split.overlap, split.notes, split.trained
        self.labels, self.label_problems = split.labels, split.label_problems
        if length:  # what is trained is blocks, in which every token is a target
            whole, rest = divmod(self.train_total("tokens") - 1, length - 1)
            self.lengths = array("q", [length] * whole + ([rest + 1] if rest else []))
            self.rows["longest"][:] = self.lengths[0]
            self.rows["trained"][:] = self.rows["tokens"]


def _scan_block(
    encoder: Encoder,
    lenient: Encoder,
    sources: list[Source],
    find_marker: FindMarker,
    task: tuple[list[KeyedRecord], int],
) -> _Findings:
    """Encodes a block of records. Of its examples, it returns only those up to the task's key."""
    (records, last_wanted_key), found, entries = task, _Findings(), []
    for keyed, result in encode_records(lenient, sources, records):
        source, place = sources[keyed.source], keyed.record.place
        entries.append(entry := index_entry(keyed, result))
        if result.length:
            found.lengths.append(result.length)
        if isinstance(result, Dropped):
            named = f"{PurePath(source.path).name} {place}" if len(sources) > 1 else place
            found.drops.append((result.reason, named))
            found.error = found.error or error_at(encoder, source, keyed, result)
            continue
        example = result.example
        images = sum(len(sequence.images) for sequence in example.sequences)
        entry |= {"tokens": len(example), "trained": example.trained_tokens, "images": images}
        if marker := find_marker(result):
            found.markers.append((marker, f"{source.path} {place}"))
        if keyed.key <= last_wanted_key and not source.held_out:
            bare = Example(example.sequences).map_images(lambda image: replace(image, content=b""))
            found.examples.append((keyed.key, bare))
        if images and len(found.image_sequences) < _IMAGE_SEQUENCES:
            found.image_sequences.append(example.sequences[-1])
    found.index = index_table(entries, *_MEASURES)
    return found
