"""Backward, gradient clipping, the optimizer step and optimizer state, for each `compute.strategy`."""

from workers.engine.base import Engine, OptimizerState
from workers.engine.strategy import Strategy

__all__ = ["Engine", "OptimizerState", "Strategy"]
