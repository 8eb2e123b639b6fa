"""The starting model's scores for preference pairs. They never change, so a run computes each once."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from workers.data.example import Example
from workers.data.shards import Split, SplitReader, read_table, write_table
from workers.engine.ranks import Ranks
from workers.step.runner import StepRunner
from workers.storage import Folder, digest

_ROWS_AT_ONCE = 256  # and so the most work that a kill can cost


def sequence_scores(runner: StepRunner, pairs: list[Example]) -> NDArray[np.float64]:
    """The log-probability of each chosen answer, and of each rejected one."""
    return np.array([[one.sum(dtype=np.float64) for one in pair] for pair in runner.log_probabilities(pairs)])


class ReferenceReader(SplitReader):
    """Gives each pair its `reference`. Every rank must make the same calls."""

    def __init__(self, split: Split, folder: Folder) -> None:
        super().__init__(split)
        self._folder, self._read = folder, set[str]()
        self._scores = np.full((split.rows, 2), np.nan)
        self._known = np.zeros(split.rows, bool)

    def take(self, positions: Iterable[int]) -> list[Example]:
        wanted = list(positions)
        pairs = zip(super().take(wanted), self._scores[wanted].tolist(), strict=True)
        return [replace(example, reference=tuple(scores)) for example, scores in pairs]

    def lacking(self, positions: Iterable[int], ranks: Ranks) -> list[int]:
        """Those that no group has scored yet."""
        if self._known.all():
            return []
        names = [name for name in self._folder.names() if name not in self._read] if ranks.is_main else []
        for name, table in ranks.broadcast({name: read_table(self._folder, name) for name in names}).items():
            self._add(name, table)
        return sorted({position for position in positions if not self._known[position]})

    def score(self, starting_model: StepRunner, positions: list[int]) -> None:
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            part = positions[start : start + _ROWS_AT_ONCE]
            chosen, rejected = sequence_scores(starting_model, super().take(part)).T
            name, table = (
                f"{digest(part)[:16]}.parquet",
                pa.table({"position": part, "chosen": chosen, "rejected": rejected}),
            )
            if starting_model.engine.ranks.is_main:
                write_table(self._folder, name, table)
            self._add(name, table)

    def _add(self, name: str, table: pa.Table) -> None:
        positions = table["position"].to_numpy()
        self._scores[positions] = np.stack([table["chosen"].to_numpy(), table["rejected"].to_numpy()], 1)
        self._known[positions] = True
        self._read.add(name)
