"""The job spec: the contract between the driver and the workers."""

from workers.spec.data import HUB, Columns, Data, Entry, Format
from workers.spec.evaluation import ACCURACY, LOG_RATIO, LOSS, MARGIN, REWARD, Goal, Metric, Reward
from workers.spec.hooks import Hook
from workers.spec.job import Spec, assign, flatten
from workers.spec.objective import Objective, Sampling, TokenWeights
from workers.spec.sections import REPOSITORY, TEMPLATES, Compute, Hub, Init, Lora, Model, Train
from workers.spec.sweep import Domain, Params, Range, Sweep
from workers.spec.vision import Modes, Vision

__all__ = [
    "ACCURACY",
    "HUB",
    "LOG_RATIO",
    "LOSS",
    "MARGIN",
    "REPOSITORY",
    "REWARD",
    "TEMPLATES",
    "Columns",
    "Compute",
    "Data",
    "Domain",
    "Entry",
    "Format",
    "Goal",
    "Hook",
    "Hub",
    "Init",
    "Lora",
    "Metric",
    "Model",
    "Modes",
    "Objective",
    "Params",
    "Range",
    "Reward",
    "Sampling",
    "Spec",
    "Sweep",
    "TokenWeights",
    "Train",
    "Vision",
    "assign",
    "flatten",
]
