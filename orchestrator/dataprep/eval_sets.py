"""Opens and encodes `eval.sets`. They are small, so the driver does it alone, before any cluster starts."""

import heapq
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from operator import itemgetter

import numpy as np

from orchestrator.dataprep.image_detection import have_images
from orchestrator.dataprep.prompts import hashes_after
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts
from orchestrator.dataprep.rows import KeyedRecord, encode_records, error_at, index_entry, read_sources
from orchestrator.dataprep.subsample import Numbers
from orchestrator.text import counted
from workers.contract.eval_sets import SetSummary
from workers.data.example import Example
from workers.data.formats.dataset_type import SUPERVISED
from workers.data.sources import Commits, Source, commits_of, find_sources
from workers.data.sources.hub import at_commit
from workers.data.tokenize.encode import Dropped, Encoder, Kept, all_dropped_error
from workers.errors import InputError
from workers.sections import Data
from workers.sections.eval_sets import SETS, EvalSet
from workers.spec import Spec

SetSources = dict[str, list[Source]]  # by the set's name

# A key of `data` in a message, but not a file's name such as /data.eval.csv or data.eval.jsonl.
_DATA_KEY = re.compile(rf"(?<![\w/.-])data\.(?:eval(?!\.\w)|({'|'.join(EvalSet.model_fields)}))\b")
_TEXT_ONLY = "has images, but a set is text. Take them out, or list their column in data.ignore_columns"


def open_sets(spec: Spec, commits: Commits) -> SetSources:
    """Finds each set's files and columns. A Hub data set that `commits` has is read at that commit."""
    opened: SetSources = {}
    for name, settings in spec.eval.sets.items():
        paths = [at_commit(path, commits) for path in settings.paths]
        with _naming(name):
            opened[name] = find_sources(settings.model_copy(update={"path": paths}).data)
            if pictured := [s.path for s in opened[name] if have_images([s])]:
                raise InputError(f"{pictured[0]} {_TEXT_ONLY}.")
        commits = commits | commits_of(opened[name])
    return opened


def files_of_sets(sets: SetSources) -> list[Source]:
    return [source for sources in sets.values() for source in sources]


@dataclass(frozen=True)
class EncodedSet:
    name: str
    sources: list[Source]
    kept: list[Kept]  # in a seeded order, so that the first are a sample too
    counts: RowCounts
    unused: int
    error: str | None  # with which a run stops

    @property
    def examples(self) -> list[Example]:
        return [row.example for row in self.kept]

    def summarize(self, trained: Numbers, system: str | None) -> tuple[SetSummary, str | None]:
        """Counts the rows, and says which are trained on. `system` is the training rows' system prompt."""
        prompts = [
            hashes_after([system] if system else [], row.content.opening[-1:])[0]
            if not isinstance(row.content, str)
            else 0
            for row in self.kept
        ]
        seen = np.flatnonzero(self.counts.among(trained) | np.isin(prompts, trained))
        tokens, truncated = (
            sum(row.trained_tokens for row in self.examples),
            self.counts.statuses["truncated"],
        )
        summary = SetSummary(len(self.kept), tokens, self.counts.dropped, truncated, self.unused, len(seen))
        if not len(seen):
            return summary, None
        first = min(seen, key=lambda row: (self.counts["source"][row], self.counts["place"][row]))
        cause = f"training has the prompts of {counted(len(seen), 'row')} of {SETS}.{self.name}"
        fix = "Its loss would hide forgetting, so remove them from one side"
        return summary, f"Overlap: {cause}, first {self.counts.place(first, self.sources)}. {fix}."

    def notes(self) -> list[str]:
        """Says what is scored, and what is left out."""
        scored = counted(len(self.kept), "row")
        beyond = f", and {self.unused:,} more are beyond its max_rows" if self.unused else ""
        lines = [f"{scored} to score{beyond}."]
        for reason, rows in self.counts.dropped.items():
            lines.append(
                f"dropped {counted(rows, 'row')} ({reason}), first at {self.counts.first_drops[reason]}."
            )
        if rows := self.counts.statuses["truncated"]:
            lines.append(f"truncated {counted(rows, 'row')} to the length limit.")
        notes = dict.fromkeys(note for source in self.sources for note in source.notes)
        lines += [note for note in notes if "task:" not in note]  # no task changes how a set is read
        if unused := dict.fromkeys(name for source in self.sources for name in source.unused):
            lines.append(f"columns that the model does not see: {', '.join(unused)}.")
        return [f"{SETS}.{self.name}: {_with_own_keys(self.name, line)}" for line in lines]


def encode_sets(spec: Spec, encoder: Encoder, sets: SetSources) -> list[EncodedSet]:
    """Goes on past a bad row, so that `check` can count them all. `encoder` is the run's."""
    encoded = []
    for name, sources in sets.items():
        with _naming(name):
            data = spec.eval.sets[name].data
            encoded.append(_encode(name, replace(encoder, data=data, dataset_type=SUPERVISED), sources))
    return encoded


def _encode(name: str, encoder: Encoder, sources: list[Source]) -> EncodedSet:
    records, unused = _sample(encoder.data, sources)
    counts, rows, error = RowCounts(*SPLIT_COLUMNS), [], None
    for keyed, result in encode_records(encoder.lenient(), sources, records):  # in file order, for the error
        if isinstance(result, Dropped):
            error = error or error_at(encoder, sources[keyed.source], keyed, result)
        elif result.example.has_images:
            raise InputError(f"{sources[keyed.source].path} {keyed.record.place} {_TEXT_ONLY}.")
        rows.append((keyed.key, keyed, result))
    kept = []
    for _, keyed, result in sorted(rows, key=itemgetter(0)):
        counts.add(index_entry(keyed, result))
        kept += [result] if isinstance(result, Kept) else []
    if not kept:
        raise InputError(error) if error else all_dropped_error("data.eval", counts.drops[0][1])
    return EncodedSet(name, sources, kept, counts, unused, error and _in_set(name, error))


def _sample(data: Data, sources: list[Source]) -> tuple[list[KeyedRecord], int]:
    """Returns `max_rows` records in file order, the same for any run, and the number of the others."""
    read = count()
    records = (keyed for keyed, _ in zip(read_sources(data, sources), read, strict=False))
    if not data.max_rows:
        return list(records), 0
    sample = heapq.nsmallest(data.max_rows, records, key=lambda keyed: keyed.key)
    return sorted(sample, key=lambda keyed: (keyed.source, keyed.row)), next(read) - len(sample)


def _with_own_keys(name: str, message: str) -> str:
    """The readers' messages name keys of `data`, where a set has its own."""
    return _DATA_KEY.sub(lambda match: ".".join(filter(None, [SETS, name, match[1]])), message)


def _in_set(name: str, message: str) -> str:
    message, key = _with_own_keys(name, message), f"{SETS}.{name}"
    return message if message.startswith(key) else f"{key}: {message}"


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(_in_set(name, str(error))) from None
