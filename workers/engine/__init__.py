"""Backward, clipping, the optimizer step and optimizer state, for each `compute.strategy`."""

from workers.engine.base import Engine, OptimizerState
from workers.engine.ddp import DDPEngine
from workers.engine.zero import Zero2Engine
from workers.engine.zero3 import Zero3Engine

ENGINES: dict[str, type[Engine]] = {"ddp": DDPEngine, "zero2": Zero2Engine, "zero3": Zero3Engine}

__all__ = ["ENGINES", "Engine", "OptimizerState"]
