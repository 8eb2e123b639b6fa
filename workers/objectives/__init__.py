"""Losses, as functions of per-token log-probabilities. A new task is a module here and a table entry."""

from collections.abc import Callable

from workers.objectives.base import Objective
from workers.objectives.likelihood import Likelihood

OBJECTIVES: dict[str, Callable[[], Objective]] = {"sft": Likelihood}

__all__ = ["OBJECTIVES", "Objective"]
