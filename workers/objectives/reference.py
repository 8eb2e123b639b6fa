"""The reference model, which is the model before training, and its precomputed logprobs of pairs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from workers.data.example import Example
from workers.data.shards import Split, SplitReader, read_table, write_table
from workers.engine.ranks import Ranks
from workers.step.runner import StepRunner
from workers.storage import Folder, digest
from workers.tasks import TaskDefinition

_ROWS_PER_FILE = 256  # and so the most work that a kill can cost


@dataclass(frozen=True)
class ReferenceModel:
    """What `Objective.setup` may ask for. Nothing is loaded unless it does."""

    ranks: Ranks
    rows: dict[SplitReader, Iterable[int]]  # the positions that are about to be read, by `open_split` reader
    load: Callable[[], StepRunner]  # by the job's spec, so the same for all trials
    load_trial: Callable[[], StepRunner] | None = None  # with its initial weights, while a trial is built
    note: Callable[[str], None] = lambda _: None

    def precompute_logprobs(self) -> None:
        """Gives the rows their `reference_logprobs`, computing those that the run has not stored yet."""
        readers = [reader for reader in self.rows if isinstance(reader, _ReferenceReader)]
        missing = {reader: reader.missing(self.rows[reader], self.ranks) for reader in readers}
        if count := sum(map(len, missing.values())):
            if self.ranks.is_main:
                pairs = "1 pair" if count == 1 else f"{count:,} pairs"
                self.note(f"Computing the reference model's logprobs for {pairs}, once for all trials.")
            runner = self.load()
            for reader, positions in missing.items():
                reader.compute(runner, positions)


def open_split(task: TaskDefinition, split: Split, cache: Folder) -> SplitReader:
    """Opens a split for a task. `cache` is where any precomputed logprobs are stored."""
    return _ReferenceReader(split, cache) if task.precomputes_reference else SplitReader(split)


def sequence_logprobs(runner: StepRunner, pairs: list[Example]) -> NDArray[np.float64]:
    """Computes the logprob of each chosen and each rejected completion, with shape (pairs, 2)."""
    return np.array([[side.sum(dtype=np.float64) for side in pair] for pair in runner.logprobs(pairs)])


class _ReferenceReader(SplitReader):
    def __init__(self, split: Split, cache: Folder) -> None:
        super().__init__(split)
        self._cache = cache
        self._files_read = set[str]()
        self._logprobs = np.full((split.rows, 2), np.nan)
        self._known = np.zeros(split.rows, bool)

    def take(self, positions: Iterable[int]) -> list[Example]:
        wanted = list(positions)
        pairs = zip(super().take(wanted), self._logprobs[wanted].tolist(), strict=True)
        return [replace(example, reference_logprobs=tuple(logprobs)) for example, logprobs in pairs]

    def missing(self, positions: Iterable[int], ranks: Ranks) -> list[int]:
        """Reads what other groups have stored, and returns the positions that none has computed."""
        if self._known.all():
            return []
        names = self._cache.names() if ranks.is_main else []
        unread = {name: read_table(self._cache, name) for name in names if name not in self._files_read}
        for name, table in ranks.broadcast(unread).items():
            self._add(name, table)
        return sorted({position for position in positions if not self._known[position]})

    def compute(self, reference: StepRunner, positions: list[int]) -> None:
        for start in range(0, len(positions), _ROWS_PER_FILE):
            part = positions[start : start + _ROWS_PER_FILE]
            chosen, rejected = sequence_logprobs(reference, super().take(part)).T
            name = f"{digest(part)[:16]}.parquet"
            table = pa.table({"position": part, "chosen": chosen, "rejected": rejected})
            if reference.ranks.is_main:
                write_table(self._cache, name, table)
            self._add(name, table)

    def _add(self, name: str, table: pa.Table) -> None:
        positions = table["position"].to_numpy()
        self._logprobs[positions] = np.stack([table["chosen"].to_numpy(), table["rejected"].to_numpy()], 1)
        self._known[positions] = True
        self._files_read.add(name)
