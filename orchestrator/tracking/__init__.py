"""Mirrors a run in MLflow, TensorBoard and W&B. The run folder is the record: no failure reaches training."""

from orchestrator.tracking.store import OFFLINE, find_artifacts, impatient_client, tracking_uri, try_store
from orchestrator.tracking.tracker import Tracker, is_behind

__all__ = [
    "OFFLINE",
    "Tracker",
    "find_artifacts",
    "impatient_client",
    "is_behind",
    "tracking_uri",
    "try_store",
]
