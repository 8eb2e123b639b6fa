"""The function that a TorchTrainer runs on every worker: load once, then pull tasks until told to stop."""

import logging
import traceback
from typing import Any

import ray

from workers.errors import InputError, OrchestratorError, RunError
from workers.protocol import Outcome, StepRecord, Task

logger = logging.getLogger(__name__)


class _QueueChannel:
    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def note(self, text: str) -> None:
        ray.get(self._queue.note.remote(text))

    def report(self, trial: str, record: StepRecord) -> bool:
        return bool(ray.get(self._queue.report.remote(trial, record)))


def serve(config: dict[str, Any]) -> None:
    from workers.worker import Worker  # here, so that Ray Train's controller need not load transformers

    queue, group = config["queue"], config["group"]
    try:
        worker = Worker(config["job"], _QueueChannel(queue))
    except Exception as error:  # a restart would meet it again
        ray.get(queue.close.remote(_portable(error)))
        raise
    ranks = worker.ranks
    while True:
        # A lease returns within seconds, so the other ranks never wait long enough to time out.
        task: Task | None
        is_open, task = ranks.from_first(
            ray.get(queue.lease.remote(group)) if ranks.is_first else (True, None)
        )
        if not is_open:
            return
        if task is None:
            continue
        try:
            outcome = worker.do(task)
        except Exception as error:
            # Other ranks may be waiting for this one, and only a restart of the group frees them.
            if ranks.count > 1 and not isinstance(error, InputError):
                raise
            outcome = Outcome(error=_portable(error))
        if ranks.is_first:
            ray.get(queue.complete.remote(group, outcome))


def _portable(error: Exception) -> OrchestratorError:
    if isinstance(error, OrchestratorError):
        return error
    logger.error("A task failed", exc_info=error)
    return RunError("".join(traceback.format_exception_only(error)).strip())
