"""A trial's length, learning rates and evaluation steps, as numbers. `plan.py` makes them from a spec."""

import math
from dataclasses import dataclass
from typing import Literal

from workers.sections import Params

DECAY_RATIO = 0.5  # a flexible schedule's decay steps, for each step before them


@dataclass(frozen=True)
class Schedule:
    """The rate warms up, stays at its peak for `stable_steps`, and then decays."""

    peak_lr: float
    steps: int
    warmup_steps: int
    stable_steps: int
    decay_steps: int
    decay: Literal["cosine", "linear", "constant"]
    stops: list[int]  # the steps at which a segment ends, with an evaluation and a checkpoint
    is_flexible: bool = False  # whether the decay may be brought forward

    def lr(self, step: int) -> float:
        """The learning rate of step `step` (from 1). It is never 0, so no step is wasted."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        progress = min(max(0, step - 1 - self.decay_start), self.decay_steps - 1) / self.decay_steps
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_lr * factors[self.decay]

    @property
    def decay_start(self) -> int:
        return self.warmup_steps + self.stable_steps

    def is_winding_down(self, done: int) -> bool:
        """Whether only a flexible schedule's decay is left after `done` steps. No time budget cuts that."""
        return self.is_flexible and done >= self.decay_start

    def decaying_after(self, step: int, ratio: float = DECAY_RATIO) -> "Schedule":
        """Brings the decay forward. The steps up to `step` keep their rates, so they need no repeating."""
        if not self.is_flexible or step >= self.decay_start:
            return self
        warmup, decay_steps = min(step, self.warmup_steps), math.ceil(ratio * step)
        steps = min(self.steps, step if self.decay == "constant" else step + decay_steps)
        stops = [*(stop for stop in self.stops if stop < steps), steps]
        return Schedule(self.lr(step), steps, warmup, step - warmup, decay_steps, self.decay, stops, True)

    def lasting(self, steps: int, done: int) -> "Schedule":
        """Brings the decay forward to end by step `steps`, or as soon as it can after step `done`."""
        start = max(steps, done + 1) if self.decay == "constant" else int(steps / (1 + DECAY_RATIO))
        return self.decaying_after(max(1, start, done, self.warmup_steps))

    def settings(self, last_step: int) -> Params:
        """The spec keys of a run that takes these steps as far as `last_step`, and keeps that one."""
        keys = {"lr": self.peak_lr, "max_steps": last_step, "schedule": self.decay, "select": "last"}
        keys |= {name: getattr(self, name) for name in ("warmup_steps", "stable_steps", "decay_steps")}
        return {f"train.{key}": value for key, value in keys.items()}
