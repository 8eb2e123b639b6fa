"""Backward, gradient clipping, the optimizer step and optimizer state, for each `compute.strategy`."""

from workers.engine.base import Engine, OptimizerState
from workers.engine.strategy import ENGINES, Strategy

__all__ = ["ENGINES", "Engine", "OptimizerState", "Strategy"]
