"""The warm groups of a run, and the queue that feeds them."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from orchestrator.plan import Placement
from orchestrator.queue import News, TaskQueue
from workers.errors import OrchestratorError
from workers.protocol import Job, Outcome, Task

_LEAVE_SECONDS = 60


def _call(method: Any, *arguments: Any) -> Any:
    return ray.get(method.remote(*arguments))


def perform(pool_name: str, task: Task) -> Outcome:
    """Has a group do a task, and waits for it. Works from any process of the driver's Ray job."""
    queue = ray.get_actor(pool_name)
    while True:
        outcome: Outcome | None = _call(queue.perform, task)
        if outcome is not None:
            return outcome


class Pool:
    def __init__(self, job: Job, placement: Placement) -> None:
        self.name = f"orchestrator-{uuid.uuid4().hex[:12]}"
        self.groups = placement.groups
        options = {"name": self.name, "num_cpus": 0, "label_selector": _on_this_node()}
        self._queue: Any = (
            ray.remote(TaskQueue).options(**options).remote(self.groups, job.spec.compute.max_failures)
        )
        self._killed = False
        self._threads = [
            threading.Thread(target=self._keep_running, args=(group, job, placement), daemon=True)
            for group in range(self.groups)
        ]
        for thread in self._threads:
            thread.start()

    def perform(self, task: Task) -> Outcome:
        return perform(self.name, task)

    def take_news(self) -> News:
        news: News = _call(self._queue.take_news)
        return news

    def is_open(self) -> bool:
        return bool(_call(self._queue.state)[0])

    def failure(self) -> OrchestratorError | None:
        """Why no group is left, if that is so."""
        failure: OrchestratorError | None = _call(self._queue.state)[1]
        return failure

    def close(self) -> None:
        """Asks the groups to checkpoint and leave."""
        _call(self._queue.close)

    def _keep_running(self, group: int, job: Job, placement: Placement) -> None:
        from orchestrator.group import cause_of, run_group

        while self.is_open():
            try:
                run_group({"queue": self._queue, "group": group, "job": job}, placement)
            except Exception as error:
                if self._killed or not _call(self._queue.group_died, group, cause_of(error)):
                    return

    def wait_until_gone(self) -> None:
        """Closes, and waits until the groups have given back their CPUs and GPUs."""
        self.close()
        for thread in self._threads:
            thread.join(_LEAVE_SECONDS)

    def kill(self) -> None:
        """A group that is still up fails at its next call to the queue, and so frees its devices."""
        self._killed = True
        ray.kill(self._queue)


@contextmanager
def warm_pool(job: Job, placement: Placement) -> Iterator[Pool]:
    pool = Pool(job, placement)
    try:
        yield pool
        pool.wait_until_gone()
    except Exception:  # not Ctrl-C, which gets here only when the user will wait no longer
        pool.wait_until_gone()
        raise
    finally:
        pool.kill()


def _on_this_node() -> dict[str, str]:
    """The queue must not be lost with a worker's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
