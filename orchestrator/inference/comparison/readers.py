"""Opens a file for both models, so that each renders a record as its own run would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from orchestrator.dataprep import rows
from orchestrator.dataprep.image_detection import with_images
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.inference.comparison.sides import Side, Sides, system_of, with_system
from orchestrator.inference.eval_data import find_with_runs_mapping, with_defaults
from orchestrator.inference.held_out import ChangedData, RunSplit
from workers.data.formats.conversations import Conversation
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Encoder, Kept
from workers.errors import InputError
from workers.spec import Spec
from workers.tasks import DEFAULT_TASK, TaskDefinition


@dataclass(frozen=True)
class Reader:
    """How one model reads one file."""

    encoder: Encoder
    source: Source


@dataclass(frozen=True)
class SharedFile:
    """Records of one file, and a reader of them for each model."""

    records: Callable[[], Iterable[rows.KeyedRecord]]
    readers: Sequence[Reader]
    is_held_out: bool  # then a row that a model cannot read is dropped, since the user did not name it

    @property
    def path(self) -> str:
        return self.readers[0].source.path

    def encode(self, keyed: rows.KeyedRecord) -> list[Kept | Dropped]:
        record = [keyed._replace(source=0)]
        return [
            result
            for reader in self.readers
            for _, result in rows.encode_records(reader.encoder, [reader.source], record, self.is_held_out)
        ]


@dataclass(frozen=True)
class OpenedFiles:
    specs: list[Spec]  # of each side, with the task that the rows are read for
    files: list[SharedFile]
    notes: list[str]


def open_files(sides: Sides, has_data: bool) -> OpenedFiles:
    """Reads rows as pairs, prompts or documents if a run had those and they fit, and else as SFT does."""
    own = {side.spec.task: side.spec.task_definition for side in sides if side.source.origin}
    tasks = [task for _, task in sorted(own.items()) if not _is_supervised(task)]
    if len(own) > 1:  # SFT reads plain text too
        tasks = [task for task in tasks if not task.dataset_type.joins_documents]
    if any(side.spec.dataset_type.has_labels for side in sides):  # under those, it would generate freely
        tasks = []
    refusals = []
    for task in [*tasks, DEFAULT_TASK]:
        specs = [
            _for_task(side.spec, task).with_params({"data.train_on": _train_on(sides)}) for side in sides
        ]
        try:
            return _data_files(sides, specs) if has_data else _held_out_files(sides, specs)
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def _train_on(sides: Sides) -> str:
    """The loss must be of the same messages: those that both were trained on, and that both get alike."""
    parts = {side.spec.data.train_on for side in sides}
    prompts = {(side.spec.data.system, *side.source.saved.prompt_format) for side in sides}
    if parts == {"all"} and len(prompts) == 1:
        return "all"
    return "last" if "last" in parts else "assistant"


def _is_supervised(task: TaskDefinition) -> bool:
    kind = task.dataset_type
    return not (kind.takes_pairs or kind.is_prompt_only or kind.joins_documents)


def _for_task(spec: Spec, task: TaskDefinition) -> Spec:
    if spec.dataset_type is task.dataset_type or (
        _is_supervised(task) and _is_supervised(spec.task_definition)
    ):
        return spec
    changes: dict[str, Any] = {
        "task": task.name,
        "objective": {"rewards": spec.objective.model_dump()["rewards"]},
    }
    if task.dataset_type.mapping_fault(spec.data.columns, spec.data.format, task.name):
        changes |= {"data.columns": None, "data.format": None}
    return spec.with_params(changes)


def _data_files(sides: Sides, specs: list[Spec]) -> OpenedFiles:
    readers, opened = [], _open_for_both(sides, specs)
    for side, given, own in zip(sides, specs, opened, strict=True):
        spec, sources = with_images(given, own)
        encoder = with_defaults(open_inputs(spec).encoder, side.source, side.spec)
        readers.append([Reader(encoder, source) for source in sources])
    files = [
        SharedFile(partial(rows.read_source, specs[0].data, number, pair[0].source), pair, is_held_out=False)
        for number, pair in enumerate(zip(*readers, strict=True))
    ]
    return OpenedFiles(specs, files, [])


def _held_out_files(sides: Sides, specs: list[Spec]) -> OpenedFiles:
    files, notes = [], []
    for owner in sides:
        if not owner.source.has_held_out_rows:
            continue
        if isinstance(split := owner.split, ChangedData):
            notes.append(f"{owner.label}'s held-out rows are left out, since {split.cause}.")
            continue
        try:
            files += list(_files_of(owner, split, sides, specs))
        except InputError:
            notes.append(f"{owner.label}'s held-out rows are left out, since they do not suit both tasks.")
    if not files:
        fix = "Name a file with --data. Any of its rows that either was trained on are left out."
        raise InputError(" ".join([*notes, fix]))
    return OpenedFiles(specs, files, notes)


def _files_of(owner: Side, split: RunSplit, sides: Sides, specs: list[Spec]) -> Iterator[SharedFile]:
    encoder_of = cache(lambda index, has_images: _encoder(owner, sides[index], specs[index], has_images))
    dataset_type = specs[[side.label for side in sides].index(owner.label)].dataset_type
    ignored = {name for spec in specs for name in spec.data.ignore_columns}
    for number in sorted({keyed.source for keyed in split.held_out}):
        source, readers = split.sources[number], []
        reading: dict[str, Any] = {
            "data.train": [{"path": source.path, "sheet": source.sheet}],
            "data.bad_rows": "skip",
        }
        reading |= {"data.encoding": source.encoding, "data.ignore_columns": sorted(ignored)}
        naming = [spec.with_params(reading) for spec in specs]
        known = {owner.label: [source]} if source.config.dataset_type is dataset_type else {}
        for index, (found,) in enumerate(_open_for_both(sides, naming, known)):
            # The entry says whether the file may name local images.
            spec, (own,) = with_images(specs[index], [replace(found, entry=source.entry)])
            readers.append(Reader(encoder_of(index, bool(spec.vision)), own))
        records = [keyed for keyed in split.held_out if keyed.source == number]
        yield SharedFile(records.copy, readers, is_held_out=True)


def _encoder(owner: Side, side: Side, spec: Spec, has_images: bool) -> Encoder:
    """A system prompt that all the owner's rows have is a setting of its run, and no part of a row."""
    spec = spec.with_params({"vision": {}}) if has_images and not spec.vision else spec
    encoder = with_defaults(open_inputs(spec).encoder.lenient(), side.source, side.spec)
    read_row, theirs, own = encoder.dataset_type.read_row, owner.source.saved.system, side.source.saved.system
    if not (theirs and own):
        return encoder

    def read(*row: Any) -> list[Conversation | str]:
        return [
            with_system(chat, own) if isinstance(chat, Conversation) and system_of(chat) == theirs else chat
            for chat in read_row(*row)
        ]

    return replace(encoder, dataset_type=replace(encoder.dataset_type, read_row=read))


def _open_for_both(
    sides: Sides, specs: list[Spec], known: dict[str, list[Source]] | None = None
) -> list[list[Source]]:
    """Opens `data.train` by each model's columns. One that cannot tell them takes the other's."""
    opened, refusals = dict(known or {}), []
    for side, spec in zip(sides, specs, strict=True):
        try:
            if side.label not in opened:
                opened[side.label] = find_with_runs_mapping(side.source, spec)
        except InputError as error:
            refusals.append(error)
    # A model that has no run only guesses at the columns, and one called text may be the other's prompt.
    lent = [opened[side.label] for side in sides if side.label in opened]
    lent = [sources for sources in lent if not sources[0].is_plain_text] or lent
    if any(map(_is_mapped, lent)):
        guessed = [opened.get(side.label) for side in sides if not side.source.origin]
        lent = [sources for sources in lent if _is_mapped(sources) or sources not in guessed]
    if not lent or (lent[0][0].is_plain_text and any(spec.dataset_type.has_labels for spec in specs)):
        raise refusals[0]
    return [
        own if (own := opened.get(side.label, [])) in lent else list(map(_bare, lent[0])) for side in sides
    ]


def _is_mapped(sources: list[Source]) -> bool:
    return bool(sources[0].config.columns or sources[0].config.format)


def _bare(source: Source) -> Source:
    """A format of one column is one model's way to render it, so the other gets only that column."""
    columns, formats = source.columns, dict(source.formats)
    for role in ("prompt", "completion"):
        if len(names := {name for _, name in formats.get(role, ()) if name}) == 1:
            columns = columns.model_copy(update={role: names.pop()})
            del formats[role]
    return replace(source, columns=columns, formats=formats)
