"""The pool of warm worker groups, and each job's allocation of them."""

import itertools
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import ray

from orchestrator.cluster import connection as cluster
from orchestrator.cluster.allocation import Demand, IdleGroup, allocate
from orchestrator.cluster.autoscaling import Reservations
from orchestrator.cluster.gpus import gpu_problems
from orchestrator.cluster.placement import GroupResources, Placement, Resources, shrunk
from workers.contract.protocol import WorkerJob
from workers.contract.work_queue import Assignment, Dispatcher, Idle, QueueStatus, WorkQueue
from workers.data.shards import Split
from workers.errors import InputError
from workers.runtime.ray_entry import DispatcherClient, QueueClient, serve

_SHUTDOWN_SECONDS = 60
_STUCK_SECONDS = 15  # for a group to leave a metric by itself, which it cannot while that holds the GIL
_NODE_RETURN_SECONDS = 30  # for a lost node to come back, before its job goes on with fewer workers


@dataclass(eq=False)
class JobAllocation:
    """The groups that a job wants and has. Its runner sets the demand, and `Pool.balance` the supply."""

    queue: QueueClient
    job: WorkerJob
    placement: Placement
    wanted: int
    gpu_problems: list[str]  # of the nodes, when they were last looked at
    working: int = 0  # groups that are up
    held: int | None = None  # groups given to it, up or not; None until the pool is first balanced
    lacks_nodes_since: float | None = None
    reservations: Reservations = field(default_factory=Reservations)

    def provide_data(self, train: Split, held_out: Split, longest: int, labels: tuple[str, ...]) -> None:
        self.job = replace(self.job, train=train, eval=held_out, longest=longest, labels=labels)
        self.queue.call(WorkQueue.provide_data, self.job)

    def poll(self, trials_left: int) -> QueueStatus:
        status = self.queue.call(WorkQueue.poll, min(max(1, trials_left), self.placement.groups))
        self.wanted, self.working = status.wanted, status.working
        for wait in status.waits:
            if not status.is_open and wait.seconds > _STUCK_SECONDS:
                ray.kill(wait.worker)
        return status

    def close(self) -> None:
        """Asks the job's groups to checkpoint and leave it."""
        self.wanted = 0
        self.reservations.close()
        self.queue.call(WorkQueue.close)

    def fit_to(self, nodes: list[Resources]) -> None:
        """Notes whether the cluster is too small for the job. If it stays so, its groups get smaller."""
        self._stop_growing_in_vain(nodes)
        placement, size = self.placement, self.placement.resources
        if size.fits(nodes, max(1, min(placement.min_groups, self.wanted))):
            self.lacks_nodes_since = None
            return
        self.lacks_nodes_since = self.lacks_nodes_since or time.monotonic()
        if placement.min_groups or time.monotonic() - self.lacks_nodes_since <= _NODE_RETURN_SECONDS:
            return
        if smaller := shrunk(self.job.spec.compute, placement, nodes):
            spec = self.job.spec.with_params({"compute.workers": smaller.resources.workers})
            self.job = replace(self.job, spec=spec, threads=smaller.resources.per_worker.cpus)
            self.placement = smaller
            self.queue.note(f"The cluster has shrunk. Going on with {smaller.describe(1)}.")

    def _stop_growing_in_vain(self, nodes: list[Resources]) -> None:
        """Asks for no more nodes once one has come whose GPUs do not work, as the next would be like it."""
        size, before = self.placement.resources, self.gpu_problems
        self.gpu_problems = gpu_problems(nodes, size.per_worker.accelerator)
        new = Counter(self.gpu_problems) - Counter(before)
        if not (new and size.per_worker.gpus):
            return
        cause = f"PyTorch cannot use the GPU of a new node: {next(iter(new))}"
        if self.placement.min_groups and not size.fits(nodes):
            self.queue.call(WorkQueue.close, InputError(f"compute: the job waits for GPUs, but {cause}"))
            return
        self.queue.note(cause)
        fitting = sum(size.fits(nodes, groups + 1) for groups in range(self.placement.min_groups))
        self.placement = replace(self.placement, min_groups=fitting)


@dataclass
class _Group:
    owner: JobAllocation  # its present or last job
    resources: GroupResources
    thread: threading.Thread
    state: Literal["busy", "idle", "leaving"] = "busy"


class Pool:
    """Worker groups that serve one job after another. One thread at a time may use it."""

    def __init__(self) -> None:
        name = f"orchestrator-{uuid.uuid4().hex[:12]}"
        options = {"name": name, "num_cpus": 0, "label_selector": cluster.this_node()}
        actor: Any = ray.remote(Dispatcher).options(**options).remote()
        self._dispatcher = DispatcherClient(name, actor)
        self.groups: dict[int, _Group] = {}
        self._numbers = itertools.count()
        self._killed = False

    def add_job(self, job: WorkerJob, placement: Placement) -> JobAllocation:
        key = uuid.uuid4().hex[:12]
        self._dispatcher.call(Dispatcher.open_queue, key, placement.groups, job.spec.compute.max_failures)
        problems = gpu_problems(cluster.nodes(), placement.resources.per_worker.accelerator)
        return JobAllocation(QueueClient(self._dispatcher, key), job, placement, placement.groups, problems)

    def balance(self, jobs: list[JobAllocation], keep_warm: bool) -> None:
        """Hands idle groups to the jobs that want more, and starts and retires groups. Call it often."""
        self.groups = {number: group for number, group in self.groups.items() if group.thread.is_alive()}
        for number in self._dispatcher.call(Dispatcher.idle_groups) & self.groups.keys():
            self.groups[number].state = "idle"
        known = cluster.known_nodes()
        nodes = known.totals(wait=False)
        owners = {owner.queue.key: owner for owner in jobs}
        demands = {}
        for key, owner in owners.items():
            owner.fit_to(nodes)
            demands[key] = Demand(owner.placement.resources, owner.job.base, owner.wanted, self._held(owner))
        idle = {
            number: IdleGroup(group.resources, group.owner.job.base)
            for number, group in self.groups.items()
            if group.state == "idle"
        }
        moves = allocate(demands, idle, self._free(jobs), keep_warm)
        for key, granted in moves.grants:
            if granted is None:
                self._start(owners[key])
            else:
                self.groups[granted].owner = owners[key]
                self.groups[granted].state = "busy"
                self._dispatcher.call(Dispatcher.assign, granted, Assignment(key, owners[key].job))
        for number in moves.retirements:
            self._retire(number)
        for owner in jobs:
            missing = min(owner.placement.min_groups, owner.wanted) - self._held(owner)
            size = owner.placement.resources
            if known.is_settled or not size.per_worker.gpus:  # a reservation holds a new node meanwhile
                for _ in range(owner.reservations.request(size, missing, known.avoiding(size.per_worker))):
                    self._start(owner)
            owner.held = self._held(owner)

    def drain(self) -> None:
        """Retires every group, and waits until they have given back their CPUs and GPUs."""
        for number in self.groups:
            self._retire(number)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for group in self.groups.values():
            group.thread.join(max(0, deadline - time.monotonic()))
        self.groups = {}

    def kill(self) -> None:
        """Kills the dispatcher. A group that is still up fails at its next call, and so frees its devices."""
        self._killed = True
        ray.kill(self._dispatcher.actor)

    def _free(self, jobs: list[JobAllocation]) -> list[Resources]:
        """Returns each node's free resources, less those of starting groups, which Ray does not count yet."""
        free = cluster.free_resources()
        for owner in jobs:
            free = owner.placement.resources.taken_from(free, max(0, self._held(owner) - owner.working))
        for group in self.groups.values():
            if group.state == "busy" and group.owner not in jobs:  # its job may have ended while it starts
                free = group.resources.taken_from(free)
        return free

    def _held(self, owner: JobAllocation) -> int:
        """Counts the job's groups, except any that still waits for nodes at a size that it has given up."""
        busy = (group for group in self.groups.values() if group.state == "busy")
        return sum(group.owner is owner and group.resources == owner.placement.resources for group in busy)

    def _retire(self, number: int) -> None:
        self.groups[number].state = "leaving"
        self._dispatcher.call(Dispatcher.assign, number, Idle.LEAVE)

    def _start(self, owner: JobAllocation) -> None:
        number = next(self._numbers)
        selector = cluster.known_nodes().avoiding(owner.placement.resources.per_worker)
        thread = cluster.ray_thread(lambda: self._run(number, group, selector))
        group = self.groups[number] = _Group(owner, owner.placement.resources, thread)
        thread.start()

    def _run(self, number: int, group: _Group, selector: dict[str, str]) -> None:
        from orchestrator.cluster.worker_group import cause_of, run_group  # which loads torch

        first = Assignment(group.owner.queue.key, group.owner.job)
        try:
            run_group(partial(serve, self._dispatcher, number, first), group.resources, selector)
        except Exception as error:
            if not self._killed and group.state == "busy":
                group.owner.wanted = 0  # until the queue has said whether to try again
                group.owner.queue.call(WorkQueue.group_died, number, cause_of(error))
