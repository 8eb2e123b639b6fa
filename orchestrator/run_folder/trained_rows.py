"""What a run trained on, as hashes, so that a later run or `eval` can tell those rows from new ones.

The record is in the run's folder and beside its weights: it outlasts the shards, and travels with an adapter.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.cache import DataSummary, Prepared, ShardCache
from orchestrator.dataprep.prompts import hashes_after, tokens_hash
from orchestrator.dataprep.split import History
from orchestrator.dataprep.subsample import Numbers
from orchestrator.filenames import IDENTITY
from orchestrator.run_folder.folder import read_result, read_spec
from workers.data.shards import Split, read_table, shard_name, write_table
from workers.errors import InputError
from workers.spec import Spec
from workers.storage import Folder, is_remote

TRAINED_ROWS = ".trained-on.parquet"  # hidden, so that it is no part of an adapter's digest
_FORMAT = 1


@dataclass(frozen=True)
class _Record:
    own: Numbers
    history: History  # that the run's split began from, with all that earlier runs in a chain trained on
    split: str  # a digest of which rows are held out; empty if the run's release stored none


def trained_on(weights: str | None, visited: tuple[Folder, ...] = ()) -> Numbers:
    """Returns the hashes of all that these weights were trained on here, or none if that is unknown."""
    record = _record_of(weights, visited)
    return np.concatenate([record.own, record.history.trained]) if record else History().trained


def has_record(weights: str | None) -> bool:
    """Whether `trained_on` knows the rows of the run that made these weights. An export's are not known."""
    record = _record_of(weights, ())
    return record is not None and len(record.own) > 0


def runs_behind(weights: str | None, visited: tuple[Folder, ...] = ()) -> Iterator[Folder]:
    """Yields the run that made these weights, and those that it began from, as far as they are there."""
    if (folder := _folder(weights)) and (run := _run_of(folder)) and run not in visited:
        yield run
        model = read_spec(run).model
        for earlier in (model.adapter, model.name):
            yield from runs_behind(earlier, (*visited, run))


def history_of(spec: Spec, run: Folder | None = None, summary: DataSummary | None = None) -> History:
    """Returns what a job's split must respect. A run that has begun, and has this summary, keeps its own."""
    if run and (record := _read(run)):
        return record.history
    return _history(spec, summary, ())


def history_notes(spec: Spec, history: History) -> list[str]:
    if spec.model.adapter and spec.data.evaluated and not len(history.trained):
        return [
            "model.adapter has no record of its training rows, so they cannot be told from held-out ones."
        ]
    return []


def has_same_split(run: Folder, before: DataSummary, now: DataSummary, split: str) -> bool:
    """Whether rows that were prepared again are divided as they were when the run began."""
    record = _read(run)
    if record and record.split and record.split != split:
        return False
    return (before.train_rows, before.eval_rows) == (now.train_rows, now.eval_rows)


def record_trained_rows(run: Folder, spec: Spec, data: Prepared) -> None:
    """Writes the record of a run that is about to train on this data, unless it has one."""
    if not run.has(TRAINED_ROWS):
        stored = read_result(run)
        history = history_of(spec, run, stored.data if stored else None)
        _write(run, _Record(_hashes(spec, data), history, data.split))


def keep_trained_rows(run: Folder) -> None:
    """Gives a run of an earlier release its record, which can be made only while its shards are there."""
    if not run.has(TRAINED_ROWS) and (record := _recover(run, (run,))) and len(record.own):
        _write(run, record)


def copy_trained_rows(run: Folder, weights: Path) -> None:
    if run.has(TRAINED_ROWS):
        (weights / TRAINED_ROWS).write_bytes(run.read(TRAINED_ROWS))


def _folder(weights: str | None) -> Folder | None:
    """None for a Hub id."""
    return Folder(weights) if weights and (is_remote(weights) or Path(weights).is_absolute()) else None


def _record_of(weights: str | None, visited: tuple[Folder, ...]) -> _Record | None:
    if not (folder := _folder(weights)):
        return None
    if not (record := _read(folder)) and (run := _run_of(folder)) and run not in visited:
        return _read(run) or _recover(run, (*visited, run))
    return record


def _history(spec: Spec, summary: DataSummary | None, visited: tuple[Folder, ...]) -> History:
    """A run that has a summary and no record is of a release that grouped rows by their first message."""
    trained = np.union1d(trained_on(spec.model.adapter, visited), trained_on(spec.model.name, visited))
    return History(
        trained, summary.eval_rows + summary.unused.get("data.max_eval_rows", 0) if summary else None
    )


def _run_of(weights: Folder) -> Folder | None:
    """Finds the run whose winner, trial or checkpoint these weights are."""
    above = weights.parent
    if weights.name == "weights" and above.parent.name == "checkpoints":
        above = above.parent.parent
    elif weights.name not in ("adapter", "model"):
        return None
    if above.parent.name == "trials" and not above.has(IDENTITY):
        above = above.parent.parent
    return above if above.has(IDENTITY) else None


def _recover(run: Folder, visited: tuple[Folder, ...]) -> _Record | None:
    if not (result := read_result(run)):
        return None
    spec = read_spec(run)
    data = ShardCache(spec.output, result.data.fingerprint).find()
    return _Record(
        _hashes(spec, data) if data else History().trained, _history(spec, result.data, visited), ""
    )


def _hashes(spec: Spec, data: Prepared) -> Numbers:
    if data.split:
        return ShardCache(spec.output, data.summary.fingerprint).read_trained()
    found = _of_documents(data.train) if data.summary.train_blocks else _of_examples(data.train, spec)
    return np.fromiter(found, np.int64)


def _of_examples(train: Split, spec: Spec) -> Iterator[int]:
    """Hashes what the shards of an earlier release have of each row: its tokens, and its last prompt."""
    preamble = [spec.data.system] if spec.data.system else []
    for shard in train.shards:
        table = read_table(train.folder, shard_name(shard))
        for ids, images in zip(table["tokens"], table["media"].to_pylist(), strict=True):
            yield tokens_hash([ids.values.to_numpy()], images)
        yield from hashes_after(preamble, filter(None, table["prompt"].to_pylist()))


def _of_documents(train: Split) -> Iterator[int]:
    """Cuts pretraining's blocks back into documents, at the EOS token that the last one ends with."""

    def blocks(shard: int) -> pa.ChunkedArray:
        return read_table(train.folder, shard_name(shard))["tokens"]

    eos, pending = blocks(train.shards[-1])[-1][-1].as_py(), blocks(0)[0].values.to_numpy()[:1]
    for shard in train.shards:
        ids = np.concatenate([pending, *(block.values.to_numpy()[1:] for block in blocks(shard))])
        *documents, pending = np.split(ids, np.flatnonzero(ids == eos) + 1)
        yield from (tokens_hash([document]) for document in documents)


def _write(run: Folder, record: _Record) -> None:
    hashes = np.concatenate([record.own, record.history.trained])
    facts = {"format": _FORMAT, "own": len(record.own), "split": record.split}
    facts["held_out_by_opening"] = record.history.held_out_by_opening
    write_table(run, TRAINED_ROWS, pa.table({"hash": hashes}, metadata={"record": json.dumps(facts)}))


def _read(folder: Folder) -> _Record | None:
    if not folder.has(TRAINED_ROWS):
        return None
    table = read_table(folder, TRAINED_ROWS)
    facts, hashes = json.loads(table.schema.metadata[b"record"]), table["hash"].to_numpy()
    if facts["format"] > _FORMAT:
        raise InputError(f"{folder.file(TRAINED_ROWS)} is from a later release. Upgrade lora-orchestrator.")
    own, earlier = np.split(hashes, [facts["own"]])
    return _Record(own, History(earlier, facts["held_out_by_opening"]), facts["split"])
