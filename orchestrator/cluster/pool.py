"""Warm groups, and the lines that jobs reach them by."""

import itertools
import threading
import time
import uuid
from dataclasses import dataclass, replace
from typing import Any

import ray

from orchestrator.cluster import connection as cluster
from orchestrator.cluster.allocation import Demand, share
from orchestrator.cluster.autoscaling import Reservations
from orchestrator.cluster.placement import GroupResources, Placement, Resources, room, shrunk
from orchestrator.cluster.work_queue import Dispatcher, QueueStatus
from workers.contract.protocol import WorkerJob, WorkItem, WorkResult

_LEAVE_SECONDS = 60
_RETURN_SECONDS = 30  # for a lost node to come back, before its job goes on with fewer workers


def _call(method: Any, *arguments: Any) -> Any:
    return ray.get(method.remote(*arguments))


def perform(address: tuple[str, str], item: WorkItem) -> WorkResult:
    """Has a group do a task, and waits for it. Works from any process of the driver's Ray job."""
    dispatcher = ray.get_actor(address[0])
    while True:
        outcome: WorkResult | None = _call(dispatcher.call, address[1], "perform", item)
        if outcome is not None:
            return outcome


class JobHandle:
    """One job's way to the pool."""

    def __init__(self, pool_name: str, dispatcher: Any, job: WorkerJob, placement: Placement) -> None:
        self.job, self.placement, self.key = job, placement, uuid.uuid4().hex[:12]
        self.address = pool_name, self.key
        self.wanted = placement.groups
        self.held: int | None = None  # groups given to it, started or not; None until they are shared out
        self.working = 0
        self.reservations = Reservations()
        self.lacks_nodes_since: float | None = None
        self._dispatcher = dispatcher
        _call(dispatcher.open, self.key, self.wanted, job.spec.compute.max_failures)

    def provide(self, job: WorkerJob) -> None:
        """Replaces a job that awaits its data."""
        self.job = job
        self._ask("provide", job)

    def fit_to(self, nodes: list[Resources]) -> None:
        """Notes whether the cluster is too small for the job. If it stays so, its groups get smaller."""
        placement, shape = self.placement, self.placement.shape
        if room(nodes, shape.per_worker) >= shape.workers * max(1, min(placement.min_groups, self.wanted)):
            self.lacks_nodes_since = None
            return
        self.lacks_nodes_since = self.lacks_nodes_since or time.monotonic()
        overdue = not placement.min_groups and time.monotonic() - self.lacks_nodes_since > _RETURN_SECONDS
        if overdue and (smaller := shrunk(self.job.spec.compute, placement, nodes)):
            spec = self.job.spec.with_params({"compute.workers": smaller.shape.workers})
            self.job = replace(self.job, spec=spec, threads=smaller.shape.per_worker.cpus)
            self.placement = smaller
            self._ask("note", f"The cluster has shrunk. Going on with {smaller.of(1)}.")

    def perform(self, item: WorkItem) -> WorkResult:
        return perform(self.address, item)

    def take_news(self, trials_left: int) -> QueueStatus:
        news: QueueStatus = self._ask("take_news", min(max(1, trials_left), self.placement.groups))
        self.wanted, self.working = news.wanted, news.working
        return news

    def is_open(self) -> bool:
        return bool(self._ask("is_open"))

    def wrap_up(self) -> None:
        self._ask("wrap_up")

    def close(self) -> None:
        """Asks the job's groups to checkpoint and leave it."""
        self.wanted = 0
        self.reservations.close()
        self._ask("close")

    def group_died(self, group: int, cause: str) -> None:
        self.wanted = 0  # until the queue has said whether to try again
        self._ask("group_died", group, cause)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return _call(self._dispatcher.call, self.key, method, *arguments)


@dataclass
class _Group:
    line: JobHandle  # its present or last job
    shape: GroupResources
    thread: threading.Thread
    state: str = "busy"  # or idle, or leaving


class Pool:
    """One thread at a time may use it. Lines may be used from any."""

    def __init__(self) -> None:
        self._name = f"orchestrator-{uuid.uuid4().hex[:12]}"
        options = {"name": self._name, "num_cpus": 0, "label_selector": cluster.this_node()}
        self._dispatcher: Any = ray.remote(Dispatcher).options(**options).remote()
        self._groups: dict[int, _Group] = {}
        self._numbers = itertools.count()
        self._killed = False

    @property
    def is_cold(self) -> bool:
        return not self._groups

    def open(self, job: WorkerJob, placement: Placement) -> JobHandle:
        return JobHandle(self._name, self._dispatcher, job, placement)

    def balance(self, lines: list[JobHandle], keep_warm: bool) -> None:
        """Hands idle groups to the jobs that want more, and starts and ends groups. Call it often."""
        self._groups = {number: group for number, group in self._groups.items() if group.thread.is_alive()}
        for number in _call(self._dispatcher.idle) & self._groups.keys():
            self._groups[number].state = "idle"
        nodes, free = cluster.nodes(), cluster.free()
        for line in lines:
            line.fit_to(nodes)
            # Ray does not know yet what the groups that are starting will take.
            free = line.placement.shape.taken_from(free, max(0, self._held(line) - line.working))
        for group in self._groups.values():
            # It may be starting for a job that has ended.
            if group.state == "busy" and group.line not in lines:
                free = group.shape.taken_from(free)
        by_key = {line.key: line for line in lines}
        moves = share(
            {key: self._demand(line) for key, line in by_key.items()},
            {
                n: (group.shape, group.line.job.base)
                for n, group in self._groups.items()
                if group.state == "idle"
            },
            free,
            keep_warm,
        )
        for key, idle in moves.grants:
            if idle is None:
                self._start(by_key[key])
            else:
                self._groups[idle].line, self._groups[idle].state = by_key[key], "busy"
                _call(self._dispatcher.send, idle, key, by_key[key].job)
        for number in moves.retirements:
            self._retire(number)
        for line in lines:
            missing = min(line.placement.min_groups, line.wanted) - self._held(line)
            for _ in range(line.reservations.keep(line.placement.shape, missing)):
                self._start(line)
            line.held = self._held(line)

    def empty(self) -> None:
        """Ends every group, and waits until they have given back their CPUs and GPUs."""
        for number in self._groups:
            self._retire(number)
        deadline = time.monotonic() + _LEAVE_SECONDS
        for group in self._groups.values():
            group.thread.join(max(0, deadline - time.monotonic()))
        self._groups = {}

    def kill(self) -> None:
        """A group that is still up fails at its next call to the dispatcher, and so frees its devices."""
        self._killed = True
        ray.kill(self._dispatcher)

    def _demand(self, line: JobHandle) -> Demand:
        return Demand(line.placement.shape, line.job.base, line.wanted, self._held(line))

    def _held(self, line: JobHandle) -> int:
        """Not counting a group that still waits for the nodes of a shape that the job has given up."""
        busy = (group for group in self._groups.values() if group.state == "busy")
        return sum(group.line is line and group.shape == line.placement.shape for group in busy)

    def _retire(self, number: int) -> None:
        self._groups[number].state = "leaving"
        _call(self._dispatcher.send, number, "", None)

    def _start(self, line: JobHandle) -> None:
        number = next(self._numbers)
        thread = threading.Thread(target=lambda: self._run(number, group), daemon=True)
        group = self._groups[number] = _Group(line, line.placement.shape, thread)
        thread.start()

    def _run(self, number: int, group: _Group) -> None:
        from orchestrator.cluster.worker_group import cause_of, run_group

        config = {"dispatcher": self._dispatcher, "group": number, "first": (group.line.key, group.line.job)}
        try:
            run_group(config, group.shape)
        except Exception as error:
            if not self._killed and group.state == "busy":
                group.line.group_died(number, cause_of(error))
