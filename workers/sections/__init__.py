"""The sections of a job spec, as pydantic models. docs/spec.md says what each key means."""

from workers.sections.data import HUB, Columns, Data, Entry, Format
from workers.sections.evaluation import LOSS, REWARD, Metric, Reward, Sampling
from workers.sections.hooks import Hook
from workers.sections.sweep import Params, Range, Sweep
from workers.sections.training import REPOSITORY, TEMPLATES, Compute, Hub, Init, Lora, Model, Train
from workers.sections.vision import Modes, Vision
