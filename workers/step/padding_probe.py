"""Finds, by experiment, how far a sequence can be right-padded with no change in its results."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import make_pack
from workers.data.packing.padding import Padding
from workers.engine import Engine
from workers.model.logprobs import ForwardConfig
from workers.step.activations import scan_chunk

Differ = Callable[[Tensor, Tensor], bool]  # with the same answer on every rank


@dataclass(frozen=True)
class PaddingProbe:
    engine: Engine
    chunked: bool
    row: list[int]
    neighbour: list[int]  # as long as the row
    differ: Differ  # by more than two kernels round apart
    differ_at_all: Differ  # for two passes that do the same arithmetic

    def fault(self) -> str:
        """Says why no batch may be padded, if that is so."""
        short = self.row[: len(self.row) // 2]
        batched = self._logprobs([short, self.neighbour])[: len(short) - 1]
        if self.differ(batched, self._logprobs([short])):
            return "padding or the other examples of a batch would change this model's results"
        return ""

    def padding(self, longest: int) -> Padding:
        """Finds the length, if the data reaches one, at which the model switches how it encodes positions."""
        shortest, chunk = len(self.row), scan_chunk(self.engine.model, self.engine.device)
        beside, padded = cache(self._beside), cache(self._padded)

        def changes(first: int, second: int) -> bool:
            # Far positions are the sharper test, and cheap. Some models go by the batch's width instead.
            by_position = self.differ_at_all(beside(first), beside(second))
            return by_position or self.differ(padded(first), padded(second))

        if longest <= shortest or not changes(shortest, longest):
            return Padding(chunk=chunk)
        switch = bisect_left(range(longest), True, shortest + 1, key=lambda n: changes(shortest, n)) - 1
        return Padding(switch, not changes(switch + 1, longest), chunk)

    def _beside(self, length: int) -> Tensor:
        """Computes the row's logprobs beside a neighbour whose positions end as those of that length do."""
        return self._then_reset(self._logprobs([self.row, self.neighbour], length - len(self.neighbour)))

    def _padded(self, length: int) -> Tensor:
        return self._then_reset(self._logprobs([self.row + self.row[-1:] * (length - len(self.row))]))

    def _then_reset(self, logprobs: Tensor) -> Tensor:
        self._logprobs([self.row])  # dynamic rotary embeddings stay stretched until a short sequence comes
        return logprobs[: len(self.row) - 1]

    def _logprobs(self, rows: list[list[int]], last_row_offset: int = 0) -> Tensor:
        examples = [
            Example((TokenSequence.of(row, [float(at < len(self.row)) for at in range(len(row))]),))
            for row in rows
        ]
        pack = make_pack(examples, self.engine.device)
        positions = pack.positions.clone()
        positions[-len(rows[-1]) :] += last_row_offset
        config = ForwardConfig("padded", self.chunked)
        return self.engine.logprobs(replace(pack, positions=positions), config, 1)
