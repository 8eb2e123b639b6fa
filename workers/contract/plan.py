"""Turns a spec and the size of its data into a schedule. docs/training.md has the reasons."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from workers.contract.schedule import DECAY_RATIO, Schedule
from workers.sections import Params
from workers.spec import Spec

# The longest run sees this many examples, within the limits on its epochs.
_EXAMPLES = 5000
_TWO_EPOCH_EXAMPLES = 100_000
_FIXED_EPOCHS = 3  # at most, where the length must be known beforehand

_SHORT_RUN, _NARROW_MODEL = 256, 2048  # steps and hidden size, beyond which the rate falls
_FULL_LR_SCALE = 0.1
_MIXED_LR_SCALE = 0.2  # for an adapter beside modules that are trained in full
_USUAL_ALPHA = 32

_TRAINING_PER_EVALUATION = 4  # in rows, so that evaluation is a fifth of all
_GENERATION_COST = 3  # of a row that is also answered, in rows that are only scored
_FIXED_EVALUATIONS = 4
_SHORTEST_INTERVAL = 1 / 15  # of the steps


@dataclass(frozen=True)
class Plan:
    spec: Spec
    train_rows: int
    eval_rows: int
    hidden_size: int = 0  # of the model; only the automatic learning rate needs it

    def for_trial(self, params: Params) -> "Plan":
        return replace(self, spec=self.spec.with_params(params))

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.train_rows / self.spec.train.batch_size)

    @property
    def max_epochs(self) -> float:
        """The longest that `train.epochs: auto` may train."""
        at_least = min(2, max(1, _TWO_EPOCH_EXAMPLES / self.train_rows))
        return min(self.spec.task_definition.max_epochs, max(at_least, _EXAMPLES / self.train_rows))

    @property
    def is_adaptive(self) -> bool:
        """Whether the trial's own held-out scores decide its length. It always sees every row."""
        train = self.spec.train
        is_open = train.epochs == "auto" and not train.max_steps and self.max_epochs > 1
        return is_open and self._can_end_early

    @property
    def _can_end_early(self) -> bool:
        train, sweep = self.spec.train, self.spec.sweep
        needs_length = train.schedule in ("cosine", "linear") or train.stable_steps or train.decay_steps
        return bool(self.eval_rows) and not needs_length and (not sweep or sweep.search == "auto")

    @property
    def steps(self) -> int:
        epochs = self.spec.train.epochs
        if epochs == "auto":
            epochs = self.max_epochs if self.is_adaptive else min(self.max_epochs, _FIXED_EPOCHS)
        return self.spec.train.max_steps or max(1, _ceil(epochs * self.epoch_steps))

    @property
    def lr(self) -> float:
        spec, lora = self.spec, self.spec.lora
        if spec.train.lr != "auto":
            return spec.train.lr
        lr = spec.task_definition.max_lr
        if spec.has_random_weights:
            return lr
        lr /= math.cbrt(max(1, self.steps / _SHORT_RUN)) * math.sqrt(max(1, self.hidden_size / _NARROW_MODEL))
        if lora is None:
            return rounded(lr * _FULL_LR_SCALE)
        alpha = lora.effective_alpha * (math.sqrt(lora.r) if lora.variant == "rslora" else 1)
        is_mixed = lora.modules_to_save or "full" in spec.modes.values()
        return rounded(lr * min(math.sqrt(_USUAL_ALPHA / alpha), _MIXED_LR_SCALE if is_mixed else 1.0))

    @property
    def evaluation_cost(self) -> float:
        """What one evaluation costs, in training steps."""
        generates = self.spec.scores_answers and not self.spec.objective.rewards  # or a step does too
        return self.eval_rows * (_GENERATION_COST if generates else 1) / self.spec.train.batch_size

    def schedule(self) -> Schedule:
        train, steps = self.spec.train, self.steps
        warmup = train.warmup_steps or _ceil((train.warmup_ratio or 0) * steps)
        is_flexible = self.is_adaptive or (self._can_end_early and self.spec.sweep is not None)
        stable = max(0, int(steps / (1 + DECAY_RATIO)) - warmup) if is_flexible else train.stable_steps
        decay: Literal["cosine", "linear", "constant"] = "linear" if is_flexible else "cosine"
        if train.schedule != "auto":
            decay = train.schedule
        if is_flexible and decay == "constant":
            stable = max(0, steps - warmup)
        decay_steps = train.decay_steps or max(1, steps - warmup - stable)
        stops = [*(stop for stop in self._evaluations(is_flexible, warmup + stable) if stop < steps), steps]
        return Schedule(self.lr, steps, warmup, stable, decay_steps, decay, stops, is_flexible)

    def _evaluations(self, is_flexible: bool, decay_start: int) -> range | list[int]:
        every, steps, sweep = self.spec.train.eval_every, self.steps, self.spec.sweep
        if every not in ("auto", None):
            interval = every if isinstance(every, int) else self.epoch_steps
            return range(interval, steps, interval)
        affordable = max(1, _ceil(_TRAINING_PER_EVALUATION * self.evaluation_cost))
        if every == "auto" and is_flexible:  # early scores decide the most, and those of the decay nothing
            interval = max(affordable, _ceil(steps * _SHORTEST_INTERVAL))
            if interval > (latest := max(1, math.ceil(decay_start / 4))):
                return [latest, 3 * latest]  # the fewest that can show a plateau before the decay
            return [interval, 2 * interval, *range(3 * interval, decay_start + 1, 2 * interval)]
        count = _FIXED_EVALUATIONS
        if every == "auto" and not (sweep and sweep.scheduler not in (None, "none")):  # rungs are quarters
            count = min(count, max(1, steps // affordable))
        return sorted({math.ceil(steps * part / count) for part in range(1, count)})


def rounded(lr: float) -> float:
    """Keeps two digits, so that the rate that is shown is the one that is trained."""
    return float(f"{lr:.2g}")


def _ceil(value: float) -> int:
    """Rounds up, but not for floating-point noise: 0.07 × 100 is 7."""
    return math.ceil(round(value, 9))
