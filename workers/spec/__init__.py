"""The job spec: the contract between the driver and the workers."""

from workers.spec.evaluation import LOSS, Goal
from workers.spec.hooks import Hook
from workers.spec.job import Spec, assign, flatten
from workers.spec.sections import Columns, Compute, Data, Lora, Model, Train
from workers.spec.sweep import Domain, Params, Range, Sweep

__all__ = [
    "LOSS",
    "Columns",
    "Compute",
    "Data",
    "Domain",
    "Goal",
    "Hook",
    "Lora",
    "Model",
    "Params",
    "Range",
    "Spec",
    "Sweep",
    "Train",
    "assign",
    "flatten",
]
