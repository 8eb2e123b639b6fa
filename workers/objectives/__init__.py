"""Losses, as functions of per-token log-probabilities. A task's `loss_module` names one of these modules."""

from importlib import import_module

from workers.objectives.base import Objective, ObjectiveContext
from workers.tasks import TaskDefinition

__all__ = ["Objective", "ObjectiveContext", "make_objective"]


def make_objective(task: TaskDefinition, context: ObjectiveContext) -> Objective:
    """Calls `build` in the task's loss module."""
    objective: Objective = import_module(f"{__name__}.{task.loss_module}").build(context)
    return objective
