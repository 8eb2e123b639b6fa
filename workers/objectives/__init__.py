"""Losses, as functions of per-token log-probabilities. A new task is a module here and a table entry."""

from collections.abc import Callable

from workers.objectives.base import Means, Objective
from workers.objectives.likelihood import Likelihood
from workers.objectives.policy import GroupRelative, SelfCritical
from workers.objectives.preference import Preference

OBJECTIVES: dict[str, Callable[[Means], Objective]] = {
    "sft": lambda means: (SelfCritical if means.settings.self_critical else Likelihood)(means),
    "pretrain": Likelihood,
    "dpo": Preference,
    "grpo": GroupRelative,
}

__all__ = ["OBJECTIVES", "Means", "Objective"]
