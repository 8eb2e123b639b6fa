"""A trial's length, learning rates and evaluation steps: pure functions of its spec and row count."""

import math
from dataclasses import dataclass
from typing import Literal

from workers.sections import Train

_DEFAULT_EVALUATIONS = 4


@dataclass(frozen=True)
class Schedule:
    train: Train
    rows: int

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.rows / self.train.batch_size)

    @property
    def steps(self) -> int:
        return self.train.max_steps or max(1, _ceil(self.train.epochs * self.epoch_steps))

    @property
    def stops(self) -> list[int]:
        """The steps at which a segment ends, with an evaluation and a checkpoint."""
        if every := self._interval(self.train.eval_every):
            return [*range(every, self.steps, every), self.steps]
        quarters = range(1, _DEFAULT_EVALUATIONS + 1)
        return sorted({math.ceil(self.steps * quarter / _DEFAULT_EVALUATIONS) for quarter in quarters})

    def wants_checkpoint(self, step: int) -> bool:
        every = self._interval(self.train.checkpoint_every)
        return every is not None and step % every == 0

    def lr(self, step: int) -> float:
        """The learning rate of step `step` (from 1). It is never 0, so no step is wasted."""
        warmup = self.train.warmup_steps or _ceil((self.train.warmup_ratio or 0) * self.steps)
        if step <= warmup:
            return self.train.lr * step / warmup
        progress = (step - 1 - warmup) / (self.steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.train.lr * factors[self.train.schedule]

    def _interval(self, every: int | Literal["epoch"] | None) -> int | None:
        return self.epoch_steps if every == "epoch" else every


def _ceil(value: float) -> int:
    """Rounds up, but not for floating-point noise: 0.07 × 100 is 7."""
    return math.ceil(round(value, 9))
