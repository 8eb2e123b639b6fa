"""The rows that a finished model is scored on: its run's held-out ones, or another file's."""

import heapq
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.cache import ShardCache
from orchestrator.dataprep.image_detection import with_images, with_sources
from orchestrator.dataprep.in_memory import save_rows
from orchestrator.dataprep.inputs import Inputs, open_inputs
from orchestrator.dataprep.scan import Scan
from orchestrator.dataprep.subsample import order_keys
from orchestrator.inference.model_source import ModelSource, SourceRun
from orchestrator.inference.reports import Rows
from orchestrator.run_folder.fingerprint import content_digests
from orchestrator.run_folder.folder import read_identity
from workers.data.example import Example
from workers.data.formats.dataset_type import DatasetType
from workers.data.readers import Record
from workers.data.shards import SCHEMA, SHARD_ROWS, Split, SplitReader, to_row
from workers.data.shards.blocks import join_into_blocks
from workers.data.sources import Source, find_sources
from workers.data.tokenize.encode import Dropped, Encoder, nothing_left
from workers.errors import InputError
from workers.sections import Data, Entry
from workers.spec import Spec
from workers.storage import Folder


class EvalData:
    """Examples in shards, and the count of what became of the rows."""

    def __init__(self, folder: Folder, examples: Iterable[Example], length: int | None) -> None:
        self.has_images = False
        self.longest = self.tokens = self.cut = self.lost = 0
        images = Split(folder, 0).images
        rows, kept = (
            0,
            (one.with_images_in(images) for each in examples if (one := self._within(each, length))),
        )
        while block := list(islice(kept, SHARD_ROWS)):
            Split(folder, 0).write(rows // SHARD_ROWS, pa.Table.from_pylist(list(map(to_row, block)), SCHEMA))
            rows += len(block)
        self.split = Split(folder, rows)
        self.reader = SplitReader(self.split)

    def with_vision(self, spec: Spec) -> Spec:
        """A model that was trained on text may be scored on images."""
        return spec.with_params({"vision": {}}) if self.has_images and not spec.vision else spec

    fitted = with_vision

    def _within(self, example: Example, length: int | None) -> Example | None:
        cut = (replace(one, ids=one.ids[:length], weights=one.weights[:length]) for one in example.sequences)
        sequences = tuple(one for one in cut if one.weights.any() or not length)
        if not sequences or (example.has_images and sum(map(len, sequences)) < len(example)):
            self.lost += 1
            return None
        self.has_images |= example.has_images
        self.cut += sum(map(len, sequences)) < len(example)
        self.longest = max(self.longest, *map(len, sequences))
        self.tokens += sum(int(np.count_nonzero(one.weights)) for one in sequences)
        return replace(example, sequences=sequences)


@contextmanager
def open_eval_data(
    subject: ModelSource,
    spec: Spec,
    data: Any,
    most: int | None,
    length: int | None = None,
    only_chosen: bool = False,
) -> Iterator[tuple[EvalData, Rows]]:
    """`spec` is from `ModelSource.for_scoring`. Sequences are cut to `length`."""
    with tempfile.TemporaryDirectory() as scratch:
        fates: Counter[str] = Counter()
        if data is None:
            assert subject.origin
            examples, name = held_out_examples(subject.origin, spec, most), None
            fates["unused"] = max(0, subject.origin.run.data.eval_examples - (most or 2**63))
        else:
            is_path = isinstance(data, str | os.PathLike)
            if not is_path:
                spec = spec.with_params({"data.train": save_rows(data, scratch, spec.data.columns)})
            examples, name = _of_file(subject, spec, most, fates), os.fspath(data) if is_path else "data"
        if only_chosen and spec.dataset_type.sequence_names:
            examples = (replace(example, sequences=example.sequences[:1]) for example in examples)
        scored = EvalData(Folder(scratch) / "rows", examples, length)
        if not scored.reader.rows:
            raise InputError(f"length: the first {length} tokens of no row have any to predict. Raise it.")
        fates["overlong"] += scored.lost
        truncated, unused = max(fates.pop("truncated", 0), scored.cut), fates.pop("unused", 0)
        yield scored, Rows(name, scored.reader.rows, scored.tokens, dict(+fates), truncated, unused)


def held_out_examples(origin: SourceRun, spec: Spec, most: int | None) -> Iterator[Example]:
    """From the run's shards, or else from its files if they are as they were."""
    count = min(origin.run.data.eval_examples, most or 2**63)
    if cached := ShardCache(origin.spec.output, origin.run.data.fingerprint).find():
        reader = SplitReader(cached.eval)
        return (reader.take([position])[0] for position in range(count))
    gone = f"The held-out rows of {origin.run.name} are no longer in {origin.spec.output}/.shards, and"
    try:
        trained = origin.spec
        sources = (
            with_sources(trained)[1] if trained.vision else find_sources(trained.data, trained.dataset_type)
        )
    except InputError as error:
        raise InputError(f"{gone} its data cannot be read. Name a file with --data. {error}") from None
    spec = spec.model_copy(update={"data": trained.data, "task": trained.task})
    identity, now = read_identity(Folder(origin.run.path)), content_digests(spec, sources)
    if not identity or any(identity.contents.get(key) != now[key] for key in now if key.startswith("data.")):
        raise InputError(f"{gone} its data has changed. Name a file with --data.")
    inputs = open_inputs(spec)
    length = inputs.encoder.block_length
    examples = _held_out_again(inputs, sources, origin.run.data.eval_rows if length else count)
    return islice(join_into_blocks(examples, length), count) if length else examples


def _held_out_again(inputs: Inputs, sources: list[Source], count: int) -> Iterator[Example]:
    scan = Scan(inputs, sources)
    wanted = set(np.sort(scan.rows["key"][scan.eval])[:count].tolist())
    found = (entry for entry in _keyed(inputs.spec.data, sources) if entry[0] in wanted)
    for _, source, record in sorted(found, key=lambda entry: entry[0]):
        if not isinstance(fate := inputs.encoder.encode(source, record), Dropped):
            yield fate.example


def _of_file(subject: ModelSource, spec: Spec, most: int | None, fates: Counter[str]) -> Iterator[Example]:
    spec, sources = with_images(spec, _sources(subject, spec))
    encoder = open_inputs(spec).encoder
    if spec.metrics and (plain := [source.path for source in sources if source.is_plain_text]):
        key = spec.metrics[0].key
        raise InputError(f"{key}: {plain[0]} is plain text, with no prompts to answer. Set it to [].")
    examples = _encoded(encoder, sources, spec, most, fates)
    return join_into_blocks(examples, encoder.block_length) if encoder.block_length else examples


def _encoded(
    encoder: Encoder, sources: list[Source], spec: Spec, most: int | None, fates: Counter[str]
) -> Iterator[Example]:
    entries: Iterable[tuple[int, Source, Record]] = _keyed(spec.data, sources)
    if most:
        entries = heapq.nsmallest(most, entries, key=lambda entry: entry[0])
        fates["unused"] = sum(1 for source in sources for _ in source.records()) - len(entries)
    first_drop, any_kept = None, False
    for _, source, record in entries:
        if isinstance(fate := encoder.encode(source, record), Dropped):
            fates[fate.reason] += 1
            first_drop = first_drop or fate
            continue
        any_kept = True
        fates["truncated"] += fate.truncated
        yield fate.example
    if first_drop and not any_kept:
        raise nothing_left("--data", first_drop)


def _keyed(data: Data, sources: list[Source]) -> Iterator[tuple[int, Source, Record]]:
    for number, source in enumerate(sources):
        records = enumerate(source.records())
        while block := list(islice(records, SHARD_ROWS)):
            keys = order_keys(data, number, np.array([row for row, _ in block])).tolist()
            yield from ((key, source, record) for key, (_, record) in zip(keys, block, strict=True))


def _sources(subject: ModelSource, spec: Spec) -> list[Source]:
    """By the first of the run's column_mappings that fits the file, else by its columns' names."""
    data = spec.data
    if (
        subject.origin is None
        or subject.origin.spec.task != spec.task
        or data.model_dump(include={"columns", "format"})
        != (subject.origin.spec.data.model_dump(include={"columns", "format"}))
    ):
        return _found(data, spec.dataset_type)
    refusals = []
    for mapping in column_mappings(subject.origin.spec.data):
        try:
            return _found(data.model_copy(update=mapping), spec.dataset_type)
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def _found(data: Data, dataset_type: DatasetType) -> list[Source]:
    """A system prompt is no fault in plain text here, since it came with the model."""
    try:
        return find_sources(data.model_copy(update={"system": None}), dataset_type)
    except InputError as error:
        other = " For ordinary rows, add task=sft." * (
            not dataset_type.is_supervised and "data.columns" in str(error)
        )
        raise InputError(str(error).replace("data.train", "--data") + other) from None


def column_mappings(data: Data) -> list[dict[str, Any]]:
    """Each `columns` and `format` that the run used, and then none."""
    holders: list[Data | Entry] = [data, *data.entries("eval"), *data.entries("train")]
    used = [{"columns": one.columns, "format": one.format} for one in holders if one.columns or one.format]
    return [*used, {"columns": None, "format": None}]


Scored, scored_rows, held_out, mappings = EvalData, open_eval_data, held_out_examples, column_mappings
