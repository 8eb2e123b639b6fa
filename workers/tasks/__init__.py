"""One torch-free definition for each value of `task`. The losses are in `workers.objectives`."""

from workers.tasks.base import TaskDefinition
from workers.tasks.dpo import DPO, DPOKeys
from workers.tasks.grpo import GRPO, GRPOKeys
from workers.tasks.pretrain import PRETRAIN, PretrainKeys
from workers.tasks.sft import SFT, SFTKeys

__all__ = ["DEFAULT_TASK", "TASKS", "ObjectiveConfig", "TaskDefinition"]

TASKS = {task.name: task for task in (SFT, PRETRAIN, DPO, GRPO)}
DEFAULT_TASK = SFT


class ObjectiveConfig(GRPOKeys, DPOKeys, PretrainKeys, SFTKeys):
    """The `objective` section, with every task's keys. Those of other tasks stay unset."""
