"""The queues between trials and worker groups. The dispatcher runs as an actor, but knows nothing of Ray."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from workers.contract.protocol import (
    MicroBatchLimits,
    Segment,
    StepCommand,
    StepRecord,
    WorkerJob,
    WorkItem,
    WorkResult,
)
from workers.errors import OrchestratorError, RunError

POLL_SECONDS = 2.0
_STARTUP = ""  # the key that counts the failures of groups with no work item
_STORAGE = "storage"  # and that of the storage's faults, which are no item's


class Idle(Enum):
    """The reply to a group when there is nothing for it."""

    WAIT = "ask again"
    LEAVE = "stop asking"


@dataclass(frozen=True)
class Assignment:
    """A job for a group to serve, and the key of its queue."""

    key: str
    job: WorkerJob


@dataclass(frozen=True)
class Lease:
    item: WorkItem
    limits: MicroBatchLimits | None = None  # lowered, after an earlier group ran out of memory on it


@dataclass(frozen=True)
class Wait:
    """A group's call into the job's metrics, which has not returned yet."""

    what: str
    worker: Any  # a handle by which the driver can kill it
    seconds: float  # since it began, or since the queue closed


@dataclass(frozen=True)
class QueueStatus:
    """A queue's state, with the notes and steps that have arrived since the last poll."""

    notes: list[str]
    steps: list[tuple[str, StepRecord]]  # with the trial's id
    working: int  # groups that are up and serve this job
    wanted: int  # groups that it should have
    is_open: bool
    failure: OrchestratorError | None  # what closed it
    waits: list[Wait]


class _LongPolling:
    """A base whose calls block for POLL_SECONDS at most, so that no rank times out waiting for rank 0."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                while not condition():
                    await self._changed.wait()


class WorkQueue(_LongPolling):
    """Leases each work item of a job to one group at a time, and takes it back if that group dies.

    Nobody is left waiting once the queue has closed.
    """

    def __init__(self, wanted: int, max_failures: int) -> None:
        super().__init__()
        self._wanted, self._max_failures = wanted, max_failures
        self._job: WorkerJob | None = None
        self._waiting: list[WorkItem] = []
        self._leases: dict[int, WorkItem] = {}
        self._results: dict[str, WorkResult] = {}  # by the item's repr, since its params cannot be hashed
        self._groups: dict[int, str | None] = {}  # each with the trial that it has in memory
        self._failures: Counter[str] = Counter()
        self._furthest_step: Counter[str] = Counter()  # by trial
        self._fatal: dict[int, OrchestratorError] = {}
        self._restarting: dict[int, str] = {}  # groups that ran out of memory, each with a note for the user
        self._limits: dict[str, MicroBatchLimits] = {}  # by trial, or by work item
        self._waits: dict[int, tuple[str, Any, float]] = {}  # by group: what, whose, and since when
        self._notes: list[str] = []
        self._steps: list[tuple[str, StepRecord]] = []
        self._command: StepCommand = "continue"
        self._failure: OrchestratorError | None = None

    # Called by the driver.

    async def submit(self, item: WorkItem) -> WorkResult | None:
        """Queues an item unless it is already under way, and returns its result. None means: ask again."""
        key = repr(item)
        if key not in self._results and item not in [*self._waiting, *self._leases.values()]:
            self._waiting.append(item)
            self._notify()
        await self._until(lambda: key in self._results or (not self._open and item in self._waiting))
        if not self._open and item in self._waiting:
            return WorkResult(abandoned=True)
        return self._results.pop(key, None)

    async def provide_data(self, job: WorkerJob) -> None:
        """Hands the job, now with its data, to the groups that started before that was ready."""
        self._job = job
        self._notify()

    async def poll(self, wanted: int) -> QueueStatus:
        """Sets how many groups the job has work for, and returns the status. Any more leave once idle."""
        self._wanted = min(wanted, len(self._groups)) if self._startup_fails else wanted
        wanted = self._wanted if self._open else 0
        waits = [Wait(what, worker, time.monotonic() - since) for what, worker, since in self._waits.values()]
        notes, steps, self._notes, self._steps = self._notes, self._steps, [], []
        return QueueStatus(notes, steps, len(self._groups), wanted, self._open, self._failure, waits)

    async def group_died(self, group: int, cause: str) -> None:
        """Takes back the group's work item, or fails it if it has been tried often enough."""
        self._groups.pop(group, None)
        self._waits.pop(group, None)
        item = self._leases.pop(group, None)
        key = repr(item) if item else _STARTUP
        if not (restart_note := self._restarting.pop(group, None)):
            self._failures[key] += 1
        given_up = self._failures[key] > self._max_failures or group in self._fatal
        error = self._fatal.pop(group, RunError(f"A worker failed: {cause}"))
        if item and given_up and self._open:
            self._results[key] = WorkResult(error=error)
        elif item:
            self._waiting.insert(0, item)
        if self._startup_fails and not self._groups:
            await self.close(error)
        if self._open and not given_up:
            self._notes.append(f"{restart_note or error} Starting again from the last checkpoint.")
        self._notify()

    async def wrap_up(self) -> None:
        """Makes every segment end after one more step, with an evaluation."""
        if self._open:
            self._command = "wrap up"

    async def close(self, failure: OrchestratorError | None = None) -> None:
        """Makes the groups checkpoint and leave. Work items that they have not finished are abandoned."""
        if self._open:
            self._command, self._failure = "stop", failure
            self._waits = {group: (*wait[:2], time.monotonic()) for group, wait in self._waits.items()}
            self._notify()

    async def is_open(self) -> bool:
        return self._open

    # Called by the groups.

    async def wait_for_data(self) -> WorkerJob | Idle:
        await self._until(lambda: not self._open or self._job is not None)
        return (self._job or Idle.WAIT) if self._open else Idle.LEAVE

    async def lease(self, group: int) -> Lease | Idle:
        if group not in self._groups:
            self._groups[group] = None
            self._failures[_STARTUP] = 0
        await self._until(lambda: not self._open or self._next_for(group) is not None)
        if group not in self._groups:  # it died while it waited
            return Idle.LEAVE
        if self._open and (item := self._next_for(group)):
            self._waiting.remove(item)
            self._leases[group] = item
            self._groups[group] = _trial(item)
            self._notify()
            return Lease(item, self._limits.get(_trial(item) or repr(item)))
        if self._open and len(self._groups) <= self._wanted:
            return Idle.WAIT
        del self._groups[group]
        self._notify()
        return Idle.LEAVE

    async def report(self, trial: str, record: StepRecord) -> StepCommand:
        self._steps.append((trial, record))
        # A fault of the trial's own would have stopped it at the same step, so progress clears its failures.
        if record["step"] > self._furthest_step[trial]:
            self._furthest_step[trial] = record["step"]
            self._failures[_STORAGE] = 0
            for item in self._leases.values():
                if _trial(item) == trial:
                    self._failures[repr(item)] = 0
        return self._command

    async def note(self, text: str) -> None:
        self._notes.append(text)

    async def waiting_for(self, group: int, what: str | None, worker: Any) -> StepCommand:
        if what:
            self._waits.setdefault(group, (what, worker, time.monotonic()))
        else:
            self._waits.pop(group, None)
        return self._command

    async def storage_failed(self, group: int, error: OrchestratorError, restarts: bool) -> None:
        """Takes the item back without blame. If the fault lasts, the job ends, and can be resumed."""
        if not (item := self._leases.pop(group, None)):  # another of its ranks has said so
            return
        self._waiting.insert(0, item)
        self._failures[_STORAGE] += 1
        if restarts:
            self._restarting[group] = str(error)
        if self._failures[_STORAGE] > self._max_failures:
            resumes = "No trial has failed, and the same command goes on from the last checkpoint."
            await self.close(type(error)(f"{error} {resumes}"))
        elif not restarts:
            self._notes.append(f"{error} Starting again from the last checkpoint.")
        self._notify()

    async def complete(self, group: int, result: WorkResult) -> None:
        if item := self._leases.pop(group, None):
            self._results[repr(item)] = result
            self._notify()

    async def mark_fatal(self, group: int, error: OrchestratorError) -> None:
        """Prevents a retry of the item that is about to kill the group, since it would kill the next too."""
        self._fatal[group] = error

    async def lower_limits(self, group: int, limits: MicroBatchLimits, note: str) -> None:
        """Sets smaller limits for a retry after running out of memory, which then counts as no failure."""
        if (item := self._leases.get(group)) and group not in self._restarting:
            self._limits[_trial(item) or repr(item)] = limits
            self._restarting[group] = note

    @property
    def _open(self) -> bool:
        return self._command != "stop"

    @property
    def _startup_fails(self) -> bool:
        return self._failures[_STARTUP] > self._max_failures

    def _next_for(self, group: int) -> WorkItem | None:
        """Prefers the trial that the group has in memory, and leaves other idle groups theirs."""
        idle = {other: trial for other, trial in self._groups.items() if trial and other not in self._leases}
        own = [item for item in self._waiting if group in idle and _trial(item) == idle[group]]
        return next(iter(own + [item for item in self._waiting if _trial(item) not in idle.values()]), None)


class Dispatcher(_LongPolling):
    """A queue for each job, and the place where groups wait between jobs."""

    def __init__(self) -> None:
        super().__init__()
        self._queues: dict[str, WorkQueue] = {}
        self._idle: set[int] = set()
        self._next: dict[int, Assignment | Idle] = {}

    async def open_queue(self, key: str, wanted: int, max_failures: int) -> None:
        self._queues[key] = WorkQueue(wanted, max_failures)

    async def forward(self, key: str, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of a queue. `QueueClient.call` is its typed front."""
        return await getattr(self._queues[key], method)(*args, **kwargs)

    async def idle_groups(self) -> set[int]:
        return self._idle

    async def assign(self, group: int, assignment: Assignment | Idle) -> None:
        """Gives an idle group its next job. With `Idle.LEAVE`, it frees its devices and ends."""
        self._idle.discard(group)
        self._next[group] = assignment
        self._notify()

    async def next_assignment(self, group: int) -> Assignment | Idle:
        if group not in self._next:
            self._idle.add(group)
        await self._until(lambda: group in self._next)
        return self._next.pop(group, Idle.WAIT)


def _trial(item: WorkItem) -> str | None:
    return item.trial if isinstance(item, Segment) else None
