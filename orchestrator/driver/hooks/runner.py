"""When hooks run: a webhook as its job ends, and a pause once every job has."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from orchestrator.driver.hooks import actions
from orchestrator.driver.hooks.event import Event
from orchestrator.driver.request import Request
from orchestrator.process import first_interrupt_deferred
from orchestrator.results import Run
from orchestrator.text import printable
from workers.sections import Hook
from workers.spec import Spec
from workers.storage import is_remote

Target = tuple[str, str]  # a type of hook, and where it acts


class HookRunner:
    """Surrounds some jobs. An error that leaves the block is the ending of each that has had none."""

    def __init__(self, specs: list[Spec]) -> None:
        self._open = list(specs)
        self._pauses: dict[Target, list[Event]] = {}
        self._spared: set[Target] = set()
        self._untold: list[str] = []  # until the progress display has closed
        self._requests: list[Request] = []
        self._unpushed: list[Spec] = []  # finished, and only on the disk that a pause would erase

    def __enter__(self) -> Self:
        for hook in (hook for spec in self._open for hook in spec.hooks):
            with self._guarded(f"The {hook.type} hook will not work"):
                actions.target(hook)
        self._tell()
        return self

    def follow(self, requests: list[Request]) -> None:
        self._requests = requests

    def leave_running(self, spec: Spec) -> None:
        """For a run that another driver has, and that a pause would kill."""
        self._close(spec, [])

    def pushed(self, spec: Spec) -> None:
        self._unpushed = [other for other in self._unpushed if other is not spec]

    def end(self, spec: Spec, ending: Run | BaseException, is_new: bool = True) -> None:
        folder = next((request.folder for request in self._requests if request.spec is spec), None)
        path = folder.path if folder and (folder.is_remote or os.path.lexists(folder.path)) else None
        event = Event.of(folder.name if folder else spec.name, path, ending, is_new)
        due = [hook for hook in spec.hooks if event.status in hook.when]
        self._close(spec, due)
        if spec.hub.repo and isinstance(ending, Run) and not is_remote(spec.output):
            self._unpushed.append(spec)
        for hook in due:
            with self._guarded(f"The {hook.type} hook failed"):
                if hook.type != "webhook":
                    self._pauses.setdefault((hook.type, actions.target(hook)), []).append(event)
                elif is_new:
                    actions.post_webhook(actions.target(hook), event)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with first_interrupt_deferred():  # a pause may be answered with SIGTERM
            while error and self._open:
                self.end(self._open[0], error)
            for (how, name), events in self._pauses.items():
                if self._unpushed:
                    self._tell(f"{name} was not paused, and is still billed: a run is only on its disk.")
                elif (how, name) not in self._spared:
                    # The outcome is told first, since the pause may end this process.
                    self._tell(*(event.text for event in events), f"Pausing {name}.")
                    with self._guarded(f"{name} was not paused, and is still billed"):
                        actions.PAUSES[how](name, events, self._tell)
            self._tell()

    def _close(self, spec: Spec, due: list[Hook]) -> None:
        """What one job would keep running, no other job pauses."""
        self._open = [other for other in self._open if other is not spec]
        self._spared |= _targets(spec.hooks) - _targets(due)

    @contextmanager
    def _guarded(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, actions.Undelivered) else type(error).__name__
            self._untold.append(f"{consequence}: {cause}.")

    def _tell(self, *lines: str) -> None:
        for line in dict.fromkeys([*self._untold, *lines]):
            print(printable(line), file=sys.stderr, flush=True)
        self._untold = []


def _targets(hooks: list[Hook]) -> set[Target]:
    found: set[Target] = set()
    for hook in hooks:
        with suppress(Exception):  # which was reported at the start
            found.add((hook.type, actions.target(hook)))
    return found
