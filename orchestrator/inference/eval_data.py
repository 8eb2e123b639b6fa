"""The rows that a finished model is scored on: its run's held-out ones, or another file's."""

import heapq
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any

from orchestrator.dataprep import rows
from orchestrator.dataprep.cache import ShardCache
from orchestrator.dataprep.image_detection import with_images
from orchestrator.dataprep.in_memory import save_rows
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts
from orchestrator.inference.held_out import ChangedData, split_again
from orchestrator.inference.model_source import ModelSource, SourceRun
from orchestrator.inference.reports.base import Rows
from orchestrator.run_folder.trained_rows import trained_on
from workers.data.example import Example, truncate
from workers.data.formats.conversations import Conversation, Formats, Row
from workers.data.shards import SplitReader, write_split
from workers.data.shards.blocks import join_into_blocks
from workers.data.sources import Source, find_sources
from workers.data.tokenize.encode import Encoder, Kept, all_dropped_error, is_answerable
from workers.errors import InputError
from workers.generation.prompt_defaults import ColumnMapping
from workers.sections import Columns, Data
from workers.spec import Spec
from workers.storage import Folder
from workers.tasks import DEFAULT_TASK

_BY_KEY, _IN_FILE_ORDER = attrgetter("key"), attrgetter("source", "row")


class EvalData:
    """Examples in shards, truncated to `length`, and their totals."""

    def __init__(self, folder: Folder, examples: Iterable[Example], length: int | None, spec: Spec) -> None:
        self.has_images = False
        self.longest = self.tokens = self.truncated = self.dropped = self.unscored = 0
        self.split = write_split(folder, self._within(examples, length, spec))
        self.reader = SplitReader(self.split)

    def with_vision(self, spec: Spec) -> Spec:
        """Adds a `vision` section if needed, since a model trained on text may be scored on images."""
        return spec.with_params({"vision": {}}) if self.has_images and not spec.vision else spec

    def _within(self, examples: Iterable[Example], length: int | None, spec: Spec) -> Iterator[Example]:
        for whole in examples:
            example = replace(whole, sequences=tuple(truncate(whole.sequences, length))) if length else whole
            is_truncated = len(example) < len(whole)
            if not example.sequences or (whole.has_images and is_truncated):
                self.dropped += 1
                continue
            self.has_images |= example.has_images
            self.truncated += is_truncated
            self.unscored += bool(spec.metrics) and not is_answerable(example, spec.dataset_type)
            self.longest = max(self.longest, *map(len, example.sequences))
            self.tokens += example.trained_tokens
            yield example


@contextmanager
def open_eval_data(
    model: ModelSource,
    spec: Spec,
    data: Any,
    max_rows: int | None,
    length: int | None = None,
    only_chosen: bool = False,
) -> Iterator[tuple[EvalData, Rows]]:
    """Yields the examples of `data`, or else the run's held-out ones, and their counts for the report."""
    with tempfile.TemporaryDirectory() as scratch:
        counts, name = RowCounts(*SPLIT_COLUMNS), None
        if data is None:
            assert model.origin
            examples = held_out_examples(model.origin, spec, max_rows)
            unused = max(0, model.origin.run.data.eval_examples - max_rows) if max_rows else 0
        else:
            name = os.fspath(data) if isinstance(data, str | os.PathLike) else "data"
            if not isinstance(data, str | os.PathLike):
                spec = spec.with_params({"data.train": save_rows(data, scratch, spec.data.columns)})
            examples, unused, sources = _file_examples(model, spec, max_rows, counts)
        if only_chosen and spec.dataset_type.sequence_names:
            examples = (replace(example, sequences=example.sequences[:1]) for example in examples)
        found, dropped = EvalData(Folder(scratch) / "rows", examples, length, spec), counts.dropped
        if dropped and sum(dropped.values()) == counts.statuses.total():
            raise all_dropped_error("--data", counts.drops[0][1])
        if not found.split.rows:
            raise InputError(f"length: the first {length} tokens of no row have any to predict. Raise it.")
        if found.dropped:
            dropped["overlong"] = dropped.get("overlong", 0) + found.dropped
        truncated = max(counts.statuses["truncated"], found.truncated)
        report = Rows(name, found.split.rows, found.tokens, dropped, truncated, unused, found.unscored)
        if data is None:
            assert model.origin
            report = replace(report, overlap=0 if unused else model.origin.run.data.overlap or 0)
        elif (seen := counts.among(trained_on(model.stored_weights))).any():
            first = counts.place(seen.argmax(), sources)
            if not isinstance(data, str | os.PathLike):
                first = first.replace(sources[0].path, "data")
            report = replace(report, overlap=int(seen.sum()), first_overlap=first)
        yield found, report


def held_out_examples(origin: SourceRun, spec: Spec, max_rows: int | None) -> Iterator[Example]:
    """Reads the run's held-out examples from its shards, or else from its files if they are unchanged."""
    trained, summary = origin.spec, origin.run.data
    count = min(summary.eval_examples, max_rows or summary.eval_examples)
    if cached := ShardCache(trained.output, summary.fingerprint).find():
        reader = SplitReader(cached.eval)
        return (reader.take([position])[0] for position in range(count))
    try:
        split = split_again(origin, spec)
    except ChangedData as changed:
        gone = f"The held-out rows of {origin.run.name} are no longer in {trained.output}/.shards"
        message = f"{gone}, and {changed.cause}. Name a file with --data. {changed.detail}"
        raise InputError(message.rstrip()) from None
    return islice(_examples(split.encoder, split.sources, split.held_out, RowCounts()), count)


def _file_examples(
    model: ModelSource, spec: Spec, max_rows: int | None, counts: RowCounts
) -> tuple[Iterator[Example], int, list[Source]]:
    """Returns the examples of `data.train`, how many rows `max_rows` leaves unused, and the sources."""
    spec, sources = with_images(spec, find_with_runs_mapping(model, spec))
    encoder = with_defaults(open_inputs(spec).encoder, model, spec)
    if spec.metrics and (plain := [source.path for source in sources if source.is_plain_text]):
        key = spec.metrics[0].key
        raise InputError(f"{key}: {plain[0]} is plain text, with no prompts to answer. Set it to [].")
    if not max_rows:
        return _examples(encoder, sources, rows.read_sources(spec.data, sources), counts), 0, sources
    records = heapq.nsmallest(max_rows, rows.read_sources(spec.data, sources), key=_BY_KEY)
    unused = sum(source.count_rows() for source in sources) - len(records)
    return _examples(encoder, sources, sorted(records, key=_IN_FILE_ORDER), counts), unused, sources


def with_defaults(encoder: Encoder, model: ModelSource, spec: Spec) -> Encoder:
    """Gives rows the model's tools and format, as `generate` does. Its system prompt is in the spec."""
    defaults, read_row = model.saved, encoder.dataset_type.read_row
    keeps_format = not model.origin or _mapping(model.origin.spec.data) == _mapping(spec.data)

    def read(row: Row, columns: Columns, formats: Formats, system: str | None) -> list[Conversation | str]:
        def filled(chat: Conversation) -> Conversation:
            chat = chat if row.get(columns.tools or "") == [] else defaults.with_tools(chat)
            return defaults.with_format(chat) if keeps_format and "prompt" not in formats else chat

        contents = read_row(row, columns, formats, system)
        return [content if isinstance(content, str) else filled(content) for content in contents]

    return replace(encoder, dataset_type=replace(encoder.dataset_type, read_row=read))


def _examples(
    encoder: Encoder, sources: list[Source], records: Iterable[rows.KeyedRecord], counts: RowCounts
) -> Iterator[Example]:
    """Encodes lazily, and adds each row to `counts`. Pretraining's documents come out as blocks."""

    def kept() -> Iterator[Example]:
        for keyed, result in rows.encode_records(encoder, sources, records):
            counts.add(rows.index_entry(keyed, result))
            if isinstance(result, Kept):
                yield result.example

    return join_into_blocks(kept(), encoder.block_length) if encoder.block_length else kept()


def find_with_runs_mapping(model: ModelSource, spec: Spec) -> list[Source]:
    """Opens the file with the first of the run's column mappings that fits, or else by its columns' names."""
    trained = model.origin.spec if model.origin else spec
    mappings: list[dict[str, Any]] = [{}]
    has_own_mapping = _mapping(spec.data) != (
        _mapping(trained.data) if model.origin else dict(ColumnMapping())
    )
    if trained.dataset_type is spec.dataset_type and not has_own_mapping:
        mappings = [dict(mapping) for mapping in (*model.saved.columns, ColumnMapping())]
    refusals = []
    for mapping in mappings:
        try:
            # A system prompt is no fault in plain text here, since it came with the model.
            return find_sources(spec.data.model_copy(update=mapping | {"system": None}), spec.dataset_type)
        except InputError as error:
            refusals.append(str(error))
    message = refusals[0].replace("data.train", "--data")
    if not spec.dataset_type.is_supervised and "data.columns" in message:
        message += f" For ordinary rows, add task={DEFAULT_TASK.name}."
    raise InputError(message)


def _mapping(section: Data) -> dict[str, Any]:
    return {"columns": section.columns, "format": section.format}
