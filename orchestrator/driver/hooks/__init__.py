"""Runs the spec's hooks: a webhook as its job ends, and a pause once every job has.

A pause that would erase a result is refused at the start. All that fails later is reported, and never raised.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from orchestrator.driver.hooks import actions
from orchestrator.driver.hooks.disk import check_nothing_is_erased, only_copies
from orchestrator.driver.hooks.event import Event
from orchestrator.driver.request import Request
from orchestrator.process import first_interrupt_deferred
from orchestrator.results import Run
from orchestrator.text import printable
from workers.errors import InputError
from workers.sections import Hook
from workers.spec import Spec

Target = tuple[str, str]  # a type of hook, and where it acts


class HookRunner:
    """A context around some jobs. An error that leaves it is the outcome of each job that has none yet."""

    def __init__(self, specs: list[Spec]) -> None:
        self._pending = list(specs)
        self._pauses: dict[Target, list[Event]] = {}
        self._kept_running: set[Target] = set()
        self._warnings: list[str] = []  # held until the progress display has closed
        self._requests: list[Request] = []
        self._outputs = {spec.output for spec in specs}

    def __enter__(self) -> Self:
        for hook in (hook for spec in self._pending for hook in spec.hooks):
            with self._guarded(f"The {hook.type} hook will not work"):
                actions.target(hook)
        self._log()
        return self

    def follow(self, requests: list[Request]) -> None:
        """Takes up each job's spec as it will run, which may be a copy of the one that was given."""
        self._requests, self._pending = requests, [request.spec for request in requests]
        if pauses := [hook for spec in self._pending for hook in spec.hooks if hook.type != "webhook"]:
            try:
                check_nothing_is_erased(requests)
            except InputError:
                self._kept_running |= _targets(pauses)
                raise

    def leave_running(self, spec: Spec) -> None:
        """Calls off the pauses of a run that another driver has, since they would kill it."""
        self._close(spec, [])

    def end(self, spec: Spec, outcome: Run | BaseException, is_new: bool = True) -> None:
        folder = next((request.folder for request in self._requests if request.spec is spec), None)
        path = folder.path if folder and (folder.is_remote or os.path.lexists(folder.path)) else None
        event = Event.of(folder.name if folder else spec.name, path, outcome, is_new)
        due = [hook for hook in spec.hooks if event.status in hook.when]
        self._close(spec, due)
        for hook in due:
            with self._guarded(f"The {hook.type} hook failed"):
                if hook.type != "webhook":
                    self._pauses.setdefault((hook.type, actions.target(hook)), []).append(event)
                elif is_new:
                    actions.post_webhook(actions.target(hook), event)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with first_interrupt_deferred():  # a pause may be answered with SIGTERM
            while error and self._pending:
                self.end(self._pending[0], error)
            for (kind, name), events in self._pauses.items():
                if (kind, name) not in self._kept_running:
                    with self._guarded(f"{name} was not paused, and is still billed"):
                        self._pause(kind, name, events)
            self._log()

    def _pause(self, kind: str, name: str, events: list[Event]) -> None:
        if runs := only_copies(self._outputs):
            raise actions.HookError(f"its disk has the only copy of {', '.join(runs)}")
        # The outcome is printed first, since the pause may end this process.
        self._log(*(event.for_terminal() for event in events), f"Pausing {name}.")
        actions.PAUSES[kind](name, events, self._log)

    def _close(self, spec: Spec, due: list[Hook]) -> None:
        """Marks a job as ended. What it would keep running, no other job pauses."""
        self._pending = [other for other in self._pending if other is not spec]
        self._kept_running |= _targets(spec.hooks) - _targets(due)

    @contextmanager
    def _guarded(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, actions.HookError) else type(error).__name__
            self._warnings.append(f"{consequence}: {cause}.")

    def _log(self, *lines: str) -> None:
        for line in dict.fromkeys([*self._warnings, *lines]):
            print(printable(line), file=sys.stderr, flush=True)
        self._warnings = []


def _targets(hooks: list[Hook]) -> set[Target]:
    found: set[Target] = set()
    for hook in hooks:
        with suppress(Exception):  # which was reported at the start
            found.add((hook.type, actions.target(hook)))
    return found
