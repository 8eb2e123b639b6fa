"""The function that a TorchTrainer runs on every worker: start once, then serve one job after another."""

import logging
import traceback
from typing import TYPE_CHECKING, Any

import ray

from workers.contract.protocol import RestartSmaller, StepCommand, StepRecord, WorkerJob, WorkResult
from workers.errors import (
    InputError,
    OrchestratorError,
    RunError,
    first_line,
    lacks_memory,
    lost_a_peer,
    store_fault,
    unseen_output,
)
from workers.secrets import redact
from workers.storage import is_folder

if TYPE_CHECKING:
    from workers.runtime.worker import Worker

logger = logging.getLogger(__name__)


class _Queue:
    """One job's queue, inside the dispatcher. Each call returns within seconds, so no rank times out."""

    def __init__(self, dispatcher: Any, key: str) -> None:
        self._dispatcher, self._key = dispatcher, key

    def call(self, method: str, *arguments: Any) -> Any:
        return ray.get(self._dispatcher.call.remote(self._key, method, *arguments))

    def note(self, text: str) -> None:
        self.call("note", text)

    def report(self, trial: str, record: StepRecord) -> StepCommand:
        order: StepCommand = self.call("report", trial, record)
        return order


def serve(config: dict[str, Any]) -> None:
    from workers.runtime.worker import Worker

    dispatcher, group, (key, job) = config["dispatcher"], config["group"], config["first"]
    worker = None
    while job:
        queue = _Queue(dispatcher, key)
        job.worker_env.apply()
        try:
            _check_sight(job)
            if worker:
                worker.take(job, queue)
            worker = worker or Worker(job, queue)
        except Exception as error:
            if not lost_a_peer(error):  # a restart would meet it again
                queue.call("close", _portable(error))
            if worker is None or worker.ranks.count > 1:
                raise
        if job.awaits_data:
            _await_data(worker, queue)
        _do_tasks(worker, queue, group, job.spec.output)
        ranks, following = worker.ranks, None
        while following is None:
            following = ranks.broadcast(ray.get(dispatcher.next_job.remote(group)) if ranks.is_main else None)
        key, job = following


def _check_sight(job: WorkerJob) -> None:
    """The driver has asked the nodes that were there at the start. This one may have joined since."""
    if not is_folder(job.trials.parent.path):
        raise unseen_output(ray.util.get_node_ip_address(), job.spec.output)


def _await_data(worker: "Worker", queue: _Queue) -> None:
    ranks, is_open, job = worker.ranks, True, None
    while is_open and not job:
        is_open, job = ranks.broadcast(queue.call("provided") if ranks.is_main else (True, None))
    if job:
        worker.take(job, queue)


def _do_tasks(worker: "Worker", queue: _Queue, group: int, output: str) -> None:
    ranks = worker.ranks
    while True:
        needed, task, limits = ranks.broadcast(
            queue.call("lease", group) if ranks.is_main else (True, None, None)
        )
        if not needed:
            return
        if task is None:
            continue
        try:
            outcome = worker.do(task, limits)
        except RestartSmaller as restart:
            queue.call("shrink", group, restart.limits, restart.change)
            raise
        except Exception as error:
            if fault := store_fault(error, output):  # the next trial would meet it too
                logger.error("A task failed", exc_info=error)
                queue.call("close", fault)
            # Other ranks may be waiting for this one, and only a restart of the group frees them.
            if ranks.count > 1 and not isinstance(error, InputError):
                if lacks_memory(error):
                    queue.call("blame", group, _portable(error))
                raise
            outcome = WorkResult(abandoned=True) if fault else WorkResult(error=_portable(error))
        if ranks.is_main:
            queue.call("complete", group, outcome)


def _portable(error: Exception) -> OrchestratorError:
    if isinstance(error, OrchestratorError):
        return error
    logger.error("A task failed", exc_info=error)
    if lacks_memory(error):
        return RunError(
            f"Out of memory ({first_line(error)[:200]}). Lower data.max_length or lora.r, "
            "set model.quantization: nf4, or share the model between workers with compute.strategy: zero3."
        )
    return RunError(redact("".join(traceback.format_exception_only(error)).strip()))
