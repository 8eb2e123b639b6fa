"""One group of workers: a single TorchTrainer run."""

import logging
import tempfile
import traceback
import uuid
from typing import Any

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from orchestrator.plan import Placement
from workers.entry import serve
from workers.errors import first_line

logger = logging.getLogger(__name__)


def run_group(config: dict[str, Any], placement: Placement) -> None:
    """Returns when the queue closes, and raises if a worker dies."""
    each = placement.per_worker
    scaling = ScalingConfig(
        num_workers=placement.workers,
        use_gpu=each.gpus > 0,
        resources_per_worker={"CPU": each.cpus} | ({"GPU": each.gpus} if each.gpus else {}),
    )
    # Ray Train wants a folder that every worker can see, though nothing of ours goes through it.
    with tempfile.TemporaryDirectory(prefix=".ray-train-", dir=config["job"].spec.output) as scratch:
        run_config = RunConfig(name=f"group-{uuid.uuid4().hex[:12]}", storage_path=scratch)
        TorchTrainer(serve, train_loop_config=config, scaling_config=scaling, run_config=run_config).fit()


def cause_of(error: Exception) -> str:
    """The worker's own error, out of Ray's wrapping."""
    logger.error("A group failed", exc_info=error)
    causes = list(getattr(error, "worker_failures", {}).values()) or [error]
    # A rank that lost its peer has nothing useful to say.
    cause = min(causes, key=lambda failure: "gloo" in str(failure).lower() or "NCCL" in str(failure))
    if inner := getattr(cause, "health_check_failure", None):
        return f"its process died ({first_line(inner)}), perhaps for lack of memory."
    return traceback.format_exception_only(cause)[0].strip().rstrip(".") + "."
