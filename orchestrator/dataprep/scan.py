"""One pass over all rows in this process. It keeps a few numbers for each, and a sample of examples."""

import hashlib
import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.inputs import Inputs
from orchestrator.dataprep.row_counts import INDEX, RowCounts, index_of
from orchestrator.dataprep.subsample import Subsample, order_keys, within_limit
from workers.data.example import Example, TokenSequence
from workers.data.readers import Record
from workers.data.shards.blocks import join_into_blocks
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Encoder, Kept
from workers.errors import InputError

_NUMBERS = ["source", "key", "group", "longest", "tokens", "trained", "images", "content", "place"]
_ROWS = pa.schema([*INDEX, *((name, pa.int64()) for name in _NUMBERS[2:])])
_ROWS_AT_ONCE = 512
_EXAMPLES = 1024
_PICTURED = 8
_PLACES = 5


class Scan:
    def __init__(
        self, inputs: Inputs, sources: list[Source], on_kept: Callable[..., None] | None = None
    ) -> None:
        self._data, self._sources, self._strict = inputs.spec.data, sources, inputs.encoder
        overlong = self._data.overlong.replace("error", "drop")
        lenient = self._data.model_copy(update={"bad_rows": "skip", "overlong": overlong})
        own = inputs.encoder
        self._lenient = Encoder(
            inputs.tokenizer,
            lenient,
            own.context,
            inputs.spec.dataset_type,
            own.image_processor,
            own.model_supports_images,
        )
        self._units: dict[int, str] = {}  # "line" or "row", for each source
        self._earliest: list[tuple[int, int, Example]] = []  # a heap, by negated key
        self._ties = count()
        self.image_processor = inputs.encoder.image_processor
        self.pictured: list[TokenSequence] = []  # the first few that have images, with their bytes
        self.error: str | None = None
        self.lengths = array("q")
        self.dropped_at: dict[str, list[str]] = defaultdict(list)
        self._on_kept = on_kept
        try:
            self._read()
        except InputError as error:
            raise InputError(self.error) if self.error else error from None

    def _read(self) -> None:
        data, sources = self._data, self._sources
        counts = [sum(1 for _ in source.records()) if data.max_rows else 0 for source in sources]
        sample, over_limit = within_limit(data, sources, counts)
        tally = RowCounts.of(
            (rows for at in range(len(sources)) for rows in self._index(at, sample)), _NUMBERS
        )
        layout, self.summary = tally.settle(data, sources, over_limit)
        self.first_drops, self.rows = tally.first_drops, tally.numbers
        self.train, self.eval = tally.sides(layout, sources)
        if length := self._strict.block_length:
            self.summary = tally.with_blocks(self.summary, (self.train, self.eval), length)
            whole, rest = divmod(int(self.rows["tokens"][self.train].sum()) - 1, length - 1)
            self.lengths = array("q", [length] * whole + [rest + 1] * bool(rest))
            self.rows["longest"], self.rows["trained"] = (
                np.full(len(self.train), self.lengths[0]),
                self.rows["tokens"],
            )

    @property
    def examples(self) -> list[Example]:
        """The first in the training order."""
        earliest = sorted(self._earliest, reverse=True)
        trained = np.isin([-key for key, _, _ in earliest], self.rows["key"][self.train])
        examples = [example for _, _, example in earliest]
        examples = [one for one, wanted in zip(examples, trained, strict=True) if wanted] or examples
        length = self._strict.block_length
        return list(islice(join_into_blocks(examples, length), _EXAMPLES)) if length else examples

    def place(self, kept: int) -> str:
        """Of the kept row at this index."""
        source = int(self.rows["source"][kept])
        return f"{self._sources[source].path} {self._units[source]} {self.rows['place'][kept]}"

    def _index(self, number: int, sample: Subsample) -> Iterator[pa.Table]:
        records = enumerate(self._sources[number].records())
        while block := list(islice(records, _ROWS_AT_ONCE)):
            keys = order_keys(self._data, number, np.array([row for row, _ in block]))
            wanted = sample.has(np.full(len(block), number), keys)
            rows = [
                {"source": number, "row": row, "key": key} | self._judge(number, record, key)
                for (row, record), key, is_wanted in zip(block, keys.tolist(), wanted, strict=True)
                if is_wanted
            ]
            yield pa.Table.from_pylist(rows, _ROWS)

    def _judge(self, number: int, record: Record, key: int) -> dict[str, Any]:
        source = self._sources[number]
        fate = self._lenient.encode(source, record)
        if fate.length:
            self.lengths.append(fate.length)
        if isinstance(fate, Dropped):
            self._note_drop(source, record, fate)
            return index_of(fate)
        if self._on_kept:
            self._on_kept(fate.content, f"{source.path} {record.place}")
        if not source.held_out:
            add = heapq.heappushpop if len(self._earliest) == _EXAMPLES else heapq.heappush
            add(
                self._earliest,
                (-key, next(self._ties), Example(tuple(map(_without_bytes, fate.example.sequences)))),
            )
        if fate.example.has_images and len(self.pictured) < _PICTURED:
            self.pictured.append(fate.example.sequences[-1])
        self._units[number], _, place = record.place.partition(" ")
        return index_of(fate) | _measures(fate) | {"place": int(place)}

    def _note_drop(self, source: Source, record: Record, drop: Dropped) -> None:
        if len(places := self.dropped_at[drop.reason]) < _PLACES:
            places.append(f"{PurePath(source.path).name} " * (len(self._sources) > 1) + record.place)
        setting = self._data.overlong if drop.reason == "overlong" else self._data.bad_rows
        if setting == "error" and not self.error:
            try:
                self._strict.encode(source, record)
            except InputError as error:
                self.error = str(error)


def _without_bytes(sequence: TokenSequence) -> TokenSequence:
    return replace(sequence, images=tuple(replace(image, held=b"") for image in sequence.images))


def _measures(kept: Kept) -> dict[str, int]:
    sequences = kept.example.sequences
    content = hashlib.blake2b(b"".join(one.ids.tobytes() for one in sequences), digest_size=7)
    content.update("".join(image.name for image in sequences[-1].images).encode())
    return {
        "tokens": len(kept.example),
        "trained": sum(int(np.count_nonzero(one.weights)) for one in sequences),
        "images": sum(len(one.images) for one in sequences),
        "content": int(content.hexdigest(), 16),
    }
