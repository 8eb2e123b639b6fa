"""Backward, clipping, the optimizer step and optimizer state, for each `compute.strategy`."""

from workers.engine.base import Engine, OptimizerState
from workers.engine.replicated import ReplicatedEngine
from workers.engine.zero import ZeroEngine

ENGINES: dict[str, type[Engine]] = {"ddp": ReplicatedEngine, "zero3": ZeroEngine}

__all__ = ["ENGINES", "Engine", "OptimizerState"]
