"""One pass over all rows in this process, for `check`. It keeps a few numbers for each, and some examples."""

import hashlib
import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import compress, count, islice
from pathlib import PurePath

import numpy as np

from orchestrator.dataprep.inputs import Inputs
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts
from orchestrator.dataprep.rows import KeyedRecord, encode_records, index_entry, read_within_limit
from workers.data.example import Example, TokenSequence
from workers.data.shards.blocks import join_into_blocks
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Kept
from workers.errors import InputError

_EXAMPLES = 1024
_IMAGE_SEQUENCES = 8
_PLACES = 5


class Scan:
    """Counts as a run would, but goes on past a bad row. `on_kept` gets each kept row and its place."""

    def __init__(self, inputs: Inputs, sources: list[Source], on_kept: Callable[[Kept, str], None]) -> None:
        self._data, self.encoder, self._sources = inputs.spec.data, inputs.encoder, sources
        self._units: dict[int, str] = {}  # "line" or "row", for each source
        self._earliest: list[tuple[int, int, Example]] = []  # a heap, by negated key
        self._ties = count()
        self.rows = RowCounts(*SPLIT_COLUMNS, "tokens", "trained", "images", "content", "place")
        self.lengths = array("q")  # before any truncation, and of overlong rows too
        self.image_sequences: list[TokenSequence] = []  # the first few that have images, with their bytes
        self.dropped_at: dict[str, list[str]] = defaultdict(list)  # the first few places for each reason
        self.error: str | None = None  # that would stop a run
        try:
            self._read(on_kept)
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
        source = int(self.rows["source"][kept_row])
        return f"{self._sources[source].path} {self._units[source]} {self.rows['place'][kept_row]}"

    def _read(self, on_kept: Callable[[Kept, str], None]) -> None:
        records, over_limit = read_within_limit(self._data, self._sources)
        for keyed, result in encode_records(self.encoder.lenient(), self._sources, records):
            entry = index_entry(keyed, result)
            if result.length:
                self.lengths.append(result.length)
            if isinstance(result, Dropped):
                self._note_drop(keyed, result)
            else:
                on_kept(result, f"{self._sources[keyed.source].path} {keyed.record.place}")
                self._sample(keyed, result.example)
                self._units[keyed.source], _, place = keyed.record.place.partition(" ")
                entry |= _measure(result.example) | {"place": int(place)}
            self.rows.add(entry)
        data, length = self._data, self.encoder.block_length
        _, self.summary, self.train, self.eval = self.rows.split(data, self._sources, over_limit, length)
        if length:  # what is trained is blocks, in which every token is a target
            whole, rest = divmod(self.train_total("tokens") - 1, length - 1)
            self.lengths = array("q", [length] * whole + ([rest + 1] if rest else []))
            self.rows["longest"][:] = self.lengths[0]
            self.rows["trained"][:] = self.rows["tokens"]

    def _sample(self, keyed: KeyedRecord, example: Example) -> None:
        if not self._sources[keyed.source].held_out:
            push = heapq.heappushpop if len(self._earliest) == _EXAMPLES else heapq.heappush
            bare = Example(example.sequences).map_images(lambda image: replace(image, content=b""))
            push(self._earliest, (-keyed.key, next(self._ties), bare))
        if example.has_images and len(self.image_sequences) < _IMAGE_SEQUENCES:
            self.image_sequences.append(example.sequences[-1])

    def _note_drop(self, keyed: KeyedRecord, drop: Dropped) -> None:
        source, place = self._sources[keyed.source], keyed.record.place
        if len(places := self.dropped_at[drop.reason]) < _PLACES:
            places.append(f"{PurePath(source.path).name} {place}" if len(self._sources) > 1 else place)
        setting = self._data.overlong if drop.reason == "overlong" else self._data.bad_rows
        if setting == "error" and not self.error:
            try:
                self.encoder.encode(source, keyed.record)
            except InputError as error:
                self.error = str(error)


def _measure(example: Example) -> dict[str, int]:
    sequences = example.sequences
    content = hashlib.blake2b(b"".join(sequence.ids.tobytes() for sequence in sequences), digest_size=7)
    content.update("".join(image.name for image in sequences[-1].images).encode())
    return {
        "tokens": len(example),
        "trained": example.trained_tokens,
        "images": sum(len(sequence.images) for sequence in sequences),
        "content": int(content.hexdigest(), 16),
    }
