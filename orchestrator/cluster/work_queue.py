"""The queues between trials and groups. The dispatcher runs as an actor, and knows nothing of Ray."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from workers.contract.protocol import (
    MicroBatchLimits,
    Segment,
    StepCommand,
    StepRecord,
    WorkerJob,
    WorkItem,
    WorkResult,
    work_key,
)
from workers.errors import OrchestratorError, RunError

POLL_SECONDS = 2.0
_NO_TASK = ""


@dataclass(frozen=True)
class QueueStatus:
    notes: list[str]
    steps: list[tuple[str, StepRecord]]  # with the trial's id
    working: int  # groups that are up and serve this job
    wanted: int  # groups that it should have
    is_open: bool
    failure: OrchestratorError | None  # what closed it


class _Polled:
    """No call blocks for longer than POLL_SECONDS."""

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


class WorkQueue(_Polled):
    """Leases each task of a job to one group at a time, and takes it back if that group dies.

    Nobody is left waiting once the queue has closed.
    """

    def __init__(self, wanted: int, max_failures: int) -> None:
        super().__init__()
        self._wanted, self._max_failures = wanted, max_failures
        self._job: WorkerJob | None = None
        self._waiting: list[WorkItem] = []
        self._leases: dict[int, WorkItem] = {}
        self._outcomes: dict[str, WorkResult] = {}
        self._groups: dict[int, str | None] = {}  # each with the trial that it has in memory
        self._failures: Counter[str] = Counter()
        self._furthest: Counter[str] = Counter()  # each trial's step
        self._blamed: dict[int, OrchestratorError] = {}
        self._shrunk: dict[int, str] = {}  # groups that die to start again smaller, each with what to say
        self._limits: dict[str, MicroBatchLimits] = {}  # by trial, or by task
        self._notes: list[str] = []
        self._steps: list[tuple[str, StepRecord]] = []
        self._order: StepCommand = "continue"
        self._failure: OrchestratorError | None = None

    @property
    def _open(self) -> bool:
        return self._order != "stop"

    async def perform(self, item: WorkItem) -> WorkResult | None:
        """Submits a task, unless it is already under way. None means: ask again."""
        key = work_key(item)
        if key not in self._outcomes and item not in [*self._waiting, *self._leases.values()]:
            self._waiting.append(item)
            self._notify()
        await self._until(lambda: key in self._outcomes or (not self._open and item in self._waiting))
        if not self._open and item in self._waiting:
            return WorkResult(abandoned=True)
        return self._outcomes.pop(key, None)

    async def provide(self, job: WorkerJob) -> None:
        """For the groups that started before the data was ready."""
        self._job = job
        self._notify()

    async def provided(self) -> tuple[bool, WorkerJob | None]:
        """Whether the queue is open, and the job with its data if that is ready."""
        await self._until(lambda: not self._open or self._job is not None)
        return self._open, self._job

    async def lease(self, group: int) -> tuple[bool, WorkItem | None, MicroBatchLimits | None]:
        """Whether the job still needs the group, its next task if there is one yet, and any smaller fit."""
        if group not in self._groups:
            self._groups[group], self._failures[_NO_TASK] = None, 0
        await self._until(lambda: not self._open or self._next_for(group) is not None)
        if group not in self._groups:  # it died while it waited
            return False, None, None
        if self._open and (item := self._next_for(group)):
            self._waiting.remove(item)
            self._leases[group], self._groups[group] = item, _trial(item)
            self._notify()
            return True, item, self._limits.get(_trial(item) or work_key(item))
        if self._open and len(self._groups) <= self._wanted:
            return True, None, None
        del self._groups[group]
        self._notify()
        return False, None, None

    async def complete(self, group: int, outcome: WorkResult) -> None:
        if item := self._leases.pop(group, None):
            self._outcomes[work_key(item)] = outcome
            self._notify()

    async def blame(self, group: int, error: OrchestratorError) -> None:
        """The group is about to die of its task, which would kill the next group too."""
        self._blamed[group] = error

    async def shrink(self, group: int, limits: MicroBatchLimits, change: str) -> None:
        """The group is about to die for lack of memory. That is no failure while there is less to try."""
        if (item := self._leases.get(group)) and group not in self._shrunk:
            self._limits[_trial(item) or work_key(item)], self._shrunk[group] = limits, change

    async def group_died(self, group: int, cause: str) -> None:
        """Takes back the group's task, or fails it if it has been tried often enough."""
        self._groups.pop(group, None)
        item = self._leases.pop(group, None)
        culprit = work_key(item) if item else _NO_TASK
        change = self._shrunk.pop(group, None)
        self._failures[culprit] += not change
        given_up = self._failures[culprit] > self._max_failures or group in self._blamed
        error = self._blamed.pop(group, RunError(f"A worker failed: {cause}"))
        if item and given_up and self._open:
            self._outcomes[culprit] = WorkResult(error=error)
        elif item:
            self._waiting.insert(0, item)
        if self._starting_fails and not self._groups:
            await self.close(error)
        if self._open and not given_up:
            self._notes.append(f"{change or error} Starting again from the last checkpoint.")
        self._notify()

    async def wrap_up(self) -> None:
        """From now on, a segment ends after one more step, with an evaluation."""
        if self._open:
            self._order = "wrap up"

    async def close(self, failure: OrchestratorError | None = None) -> None:
        """Groups checkpoint and leave. Tasks that they have not finished are abandoned."""
        if self._open:
            self._order, self._failure = "stop", failure
            self._notify()

    async def is_open(self) -> bool:
        return self._open

    async def note(self, text: str) -> None:
        self._notes.append(text)

    async def report(self, trial: str, record: StepRecord) -> StepCommand:
        self._steps.append((trial, record))
        if record["step"] > self._furthest[trial]:  # a fault of its own would have stopped it short again
            self._furthest[trial] = record["step"]
            for item in self._leases.values():
                if _trial(item) == trial:
                    self._failures[work_key(item)] = 0
        return self._order

    async def take_news(self, wanted: int) -> QueueStatus:
        """`wanted` is how many groups the job has work for. Any more leave once they are idle."""
        self._wanted = min(wanted, len(self._groups)) if self._starting_fails else wanted
        notes, steps, self._notes, self._steps = self._notes, self._steps, [], []
        return QueueStatus(
            notes, steps, len(self._groups), self._wanted * self._open, self._open, self._failure
        )

    @property
    def _starting_fails(self) -> bool:
        return self._failures[_NO_TASK] > self._max_failures

    def _next_for(self, group: int) -> WorkItem | None:
        """Its own trial first. A trial that another idle group has in memory is left to that group."""
        idle = {g: trial for g, trial in self._groups.items() if trial and g not in self._leases}
        own = [item for item in self._waiting if group in idle and _trial(item) == idle[group]]
        return next(iter(own + [item for item in self._waiting if _trial(item) not in idle.values()]), None)


class Dispatcher(_Polled):
    """A queue for each job, and the place where groups wait between jobs."""

    def __init__(self) -> None:
        super().__init__()
        self._queues: dict[str, WorkQueue] = {}
        self._idle: set[int] = set()
        self._next: dict[int, tuple[str, WorkerJob | None]] = {}

    async def open(self, key: str, wanted: int, max_failures: int) -> None:
        self._queues[key] = WorkQueue(wanted, max_failures)

    async def call(self, key: str, method: str, *arguments: Any) -> Any:
        return await getattr(self._queues[key], method)(*arguments)

    async def idle(self) -> set[int]:
        return self._idle

    async def send(self, group: int, key: str, job: WorkerJob | None) -> None:
        """Gives an idle group its next job. With None, it frees its devices and ends."""
        self._idle.discard(group)
        self._next[group] = key, job
        self._notify()

    async def next_job(self, group: int) -> tuple[str, WorkerJob | None] | None:
        """None means: ask again."""
        if group not in self._next:
            self._idle.add(group)
        await self._until(lambda: group in self._next)
        return self._next.pop(group, None)


def _trial(item: WorkItem) -> str | None:
    return item.trial if isinstance(item, Segment) else None
