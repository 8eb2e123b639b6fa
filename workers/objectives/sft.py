"""The loss of supervised fine-tuning and pretraining."""

from workers.objectives.base import Objective, ObjectiveContext
from workers.objectives.cross_entropy import CrossEntropyObjective
from workers.objectives.self_critical import SelfCriticalObjective


def build(context: ObjectiveContext) -> Objective:
    return (
        SelfCriticalObjective(context) if context.settings.self_critical else CrossEntropyObjective(context)
    )
