"""The queue between trials and groups. It runs as an actor, and knows nothing of Ray."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from workers.errors import OrchestratorError, RunError
from workers.protocol import Outcome, Segment, StepRecord, Task, task_key

POLL_SECONDS = 2.0


@dataclass
class News:
    notes: list[str] = field(default_factory=list)
    steps: list[tuple[str, StepRecord]] = field(default_factory=list)  # with the trial's id


class TaskQueue:
    """Leases each task to one group at a time, and takes it back if that group dies.

    No call blocks for longer than POLL_SECONDS, and nobody is left waiting once the queue has closed.
    """

    def __init__(self, groups: int, max_failures: int) -> None:
        self._groups = set(range(groups))
        self._max_failures = max_failures
        self._waiting: list[Task] = []
        self._leases: dict[int, Task] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._in_memory: dict[int, str | None] = {}  # the trial that each group last worked on
        self._failures: Counter[str] = Counter()
        self._news = News()
        self._open = True
        self._failure: OrchestratorError | None = None
        self._changed = asyncio.Event()

    async def perform(self, task: Task) -> Outcome | None:
        """Submits a task, unless it is already under way. None means: ask again."""
        key = task_key(task)
        if key not in self._outcomes and task not in [*self._waiting, *self._leases.values()]:
            self._waiting.append(task)
            self._notify()
        await self._until(lambda: key in self._outcomes or (not self._open and task in self._waiting))
        if not self._open and task in self._waiting:
            return Outcome(abandoned=True)
        return self._outcomes.pop(key, None)

    async def lease(self, group: int) -> tuple[bool, Task | None]:
        """Whether the queue is still open, and the group's next task if there is one yet."""
        await self._until(lambda: not self._open or self._next_for(group) is not None)
        task = self._next_for(group) if self._open else None
        if task:
            self._waiting.remove(task)
            self._leases[group] = task
            self._in_memory[group] = _trial(task)
            self._notify()
        return self._open, task

    async def complete(self, group: int, outcome: Outcome) -> None:
        if task := self._leases.pop(group, None):
            self._outcomes[task_key(task)] = outcome
            self._notify()

    async def group_died(self, group: int, cause: str) -> bool:
        """Takes back the group's task. Returns whether to start the group again."""
        self._in_memory.pop(group, None)
        task = self._leases.pop(group, None)
        culprit = task_key(task) if task else f"group {group}"
        self._failures[culprit] += 1
        given_up = self._failures[culprit] > self._max_failures
        error = RunError(f"A worker failed: {cause}")
        if task and given_up and self._open:
            self._outcomes[culprit] = Outcome(error=error)
        elif task:
            self._waiting.insert(0, task)
        elif given_up:
            self._groups.discard(group)
            if not self._groups:
                await self.close(error)
        if self._open and not given_up:
            self._news.notes.append(f"{error} Starting again from the last checkpoint.")
        self._notify()
        return self._open and group in self._groups

    async def close(self, failure: OrchestratorError | None = None) -> None:
        """Groups checkpoint and leave. Tasks that they have not finished are abandoned."""
        if self._open:
            self._open, self._failure = False, failure
            self._notify()

    async def state(self) -> tuple[bool, OrchestratorError | None]:
        """Whether the queue is open, and the failure that closed it."""
        return self._open, self._failure

    async def note(self, text: str) -> None:
        self._news.notes.append(text)

    async def report(self, trial: str, record: StepRecord) -> bool:
        self._news.steps.append((trial, record))
        return not self._open

    async def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    def _next_for(self, group: int) -> Task | None:
        """Its own trial first. A trial that another idle group has in memory is left to that group."""
        idle = {g: trial for g, trial in self._in_memory.items() if trial and g not in self._leases}
        own = [task for task in self._waiting if group in idle and _trial(task) == idle[group]]
        return next(iter(own + [task for task in self._waiting if _trial(task) not in idle.values()]), None)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                while not condition():
                    await self._changed.wait()


def _trial(task: Task) -> str | None:
    return task.trial if isinstance(task, Segment) else None
