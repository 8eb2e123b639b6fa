"""One torch-free definition for each value of `task`. The losses are in `workers.objectives`."""

from workers.tasks.base import TaskDefinition
from workers.tasks.classify import CLASSIFY
from workers.tasks.dpo import DPO, DPOKeys
from workers.tasks.grpo import GRPO, GRPOKeys
from workers.tasks.pretrain import PRETRAIN
from workers.tasks.sft import SFT, SFTKeys, SFTLossKeys

__all__ = ["DEFAULT_TASK", "TASKS", "ObjectiveConfig", "TaskDefinition"]

TASKS = {task.name: task for task in (SFT, CLASSIFY, PRETRAIN, DPO, GRPO)}
DEFAULT_TASK = SFT


# A stored spec and a model card list the keys from the last base to the first, so a new task's go first.
class ObjectiveConfig(SFTKeys, GRPOKeys, DPOKeys, SFTLossKeys):
    """The `objective` section, with every task's keys. Those of other tasks stay unset."""
