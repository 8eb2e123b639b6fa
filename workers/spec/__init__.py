"""The job spec: the contract between the driver and the workers."""

from workers.spec.data import HUB, Columns, Data, Entry, Format
from workers.spec.evaluation import LOSS, Goal
from workers.spec.hooks import Hook
from workers.spec.job import Spec, assign, flatten
from workers.spec.sections import REPOSITORY, TEMPLATES, Compute, Hub, Lora, Model, Train
from workers.spec.sweep import Domain, Params, Range, Sweep

__all__ = [
    "HUB",
    "LOSS",
    "REPOSITORY",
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
