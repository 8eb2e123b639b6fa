"""Tells the user's Tune objects of each change in the journal, and applies the scheduler's decisions."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Self

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from orchestrator.cluster.tune_compat import StubTrial
from orchestrator.run_folder.folder import read_identity
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.sweep.planner import max_trials
from orchestrator.sweep.tune_objects import TuneObjects
from orchestrator.sweep.tune_objects.binding import Binding, binding_of, class_name, innermost
from orchestrator.sweep.tune_objects.callbacks import CallbackRelay
from orchestrator.sweep.tune_objects.results import ERRORS, Say, call, flat_result, has_ended, last_result
from orchestrator.sweep.tune_objects.searcher import SearcherRelay
from workers.contract.plan import Plan
from workers.errors import RunError
from workers.sections import Params
from workers.storage import Folder

_LOGGERS = "tune"  # the folder of the run in which Tune's loggers write


class Relay(AbstractContextManager["Relay"]):
    """It is also the `tune_controller` that a scheduler gets."""

    def __init__(self, objects: TuneObjects, job: Plan, journal: Journal, run: Folder, say: Say) -> None:
        self._objects, self._job, self._journal, self._run, self._say = objects, job, journal, run, say
        self._states: dict[str, TrialState] = {}  # as of the last change that was passed on
        self._trials: dict[str, Trial] = {}
        self._listed: list[Trial] = []
        self._changes = 0
        self._decided: tuple[str, int] | None = None  # the trial and step that the scheduler saw last
        self._searcher: SearcherRelay | None = None
        self.callbacks = CallbackRelay(objects.callbacks, self._listed, say)

    def __enter__(self) -> Self:
        """Brings the searcher and the scheduler up to date. Callbacks hear only of what is new."""
        for given in (self._objects.search_alg, self._objects.scheduler):
            if given is not None:
                identity = read_identity(self._run)
                self._binding(given).run = identity.id if identity else None
                self._note_own_metric(given)
        if (searcher := self._objects.search_alg) is not None:
            self._searcher = SearcherRelay(searcher, self._binding(searcher), self._job, self._say)
        self.update(is_replay=True)
        self.callbacks.setup(max_trials(self._job))
        return self

    def __exit__(self, kind: Any, *exception: object) -> None:
        with suppress(RunError) if kind else nullcontext():  # the first error is the one to report
            self.callbacks.on_experiment_end()

    @property
    def searcher(self) -> Callable[[], Params | None] | None:
        searcher = self._searcher
        return (lambda: searcher.suggest(self._states)) if searcher else None

    def start(self, state: TrialState) -> None:
        self.update()
        if self._objects:
            self.callbacks.on_start(self._trials[state.id])

    def decide(self, state: TrialState) -> TrialState:
        """Lets the scheduler stop a trial, before the journal has its new steps."""
        if self._objects.scheduler is None or not self._is_evaluated(state):
            return state
        # Tune takes a paused trial up again whenever it has room, so only STOP changes the outcome.
        stops = self._ask_scheduler(state) == TrialScheduler.STOP
        return replace(state, status="stopped") if stops and state.status == "running" else state

    def update(self, is_replay: bool = False) -> None:
        """Passes on the journal's changes since the last call."""
        for state in self._journal.changes[self._changes :] if self._objects else []:
            self._changes += 1
            is_evaluated, before = self._is_evaluated(state), self._states.get(state.id)
            trial = self._updated_trial(state, is_evaluated)
            if self._searcher and self._is_news(self._objects.search_alg):
                if before is None:
                    self._searcher.on_suggested(state, self._states)
                else:
                    self._searcher.on_reported(state, is_evaluated)
            if self._is_news(self._objects.scheduler):
                self._tell_scheduler(state, before, is_evaluated)
            self._states[state.id] = state
            if is_evaluated and not is_replay:
                self.callbacks.on_result(trial, trial.last_result)
            if has_ended(state):
                self.callbacks.on_end(trial)

    def get_trials(self) -> list[Trial]:
        return list(self._listed)

    def get_live_trials(self) -> set[Trial]:
        return {trial for trial in self._listed if trial.status == Trial.RUNNING}

    def _binding(self, tune_object: Any) -> Binding:
        binding = binding_of(tune_object)
        assert binding
        return binding

    def _is_news(self, tune_object: Any) -> bool:
        """Whether the object has not been told of this change, in this call of `run` or an earlier one."""
        if tune_object is None or (binding := self._binding(tune_object)).changes >= self._changes:
            return False
        binding.changes = self._changes
        return True

    def _is_evaluated(self, state: TrialState) -> bool:
        before = self._states.get(state.id)
        has_new_steps = len(state.history) > (len(before.history) if before else 0)
        return has_new_steps and last_result(self._job, state) is not None

    def _updated_trial(self, state: TrialState, is_evaluated: bool) -> Trial:
        if state.id not in self._trials:
            folder = self._run.on_disk / _LOGGERS / state.id
            self._trials[state.id] = StubTrial(state.id, dict(state.params), folder, self._run.name)
            self._listed.append(self._trials[state.id])
        trial = self._trials[state.id]
        if is_evaluated:
            trial.update_last_result(last_result(self._job, state))
        if state.status == "running":
            trial.set_status(Trial.RUNNING)
        elif state.status in ERRORS:
            trial.set_status(Trial.ERROR)
        else:
            trial.set_status(Trial.TERMINATED if has_ended(state) else Trial.PAUSED)
        return trial

    def _tell_scheduler(self, state: TrialState, before: TrialState | None, is_evaluated: bool) -> None:
        trial, scheduler = self._trials[state.id], self._objects.scheduler
        if before is None or has_ended(before):  # a failed trial may be tried again
            call(self._say, scheduler, "on_trial_add", self, trial)
        if is_evaluated and self._decided != (state.id, len(state.history)):
            self._ask_scheduler(state)
        if state.status in ERRORS:
            call(self._say, scheduler, "on_trial_error", self, trial)
        elif has_ended(state):
            result = flat_result(self._job, trial.last_result)
            call(self._say, scheduler, "on_trial_complete", self, trial, result)

    def _ask_scheduler(self, state: TrialState) -> Any:
        result = last_result(self._job, state)
        assert result
        self._decided = state.id, len(state.history)
        trial, flat = self._trials[state.id], flat_result(self._job, result)
        return call(self._say, self._objects.scheduler, "on_trial_result", self, trial, flat)

    def _note_own_metric(self, tune_object: Any) -> None:
        goal = self._job.spec.goal.metric
        if (metric := innermost(tune_object).metric) != goal and isinstance(metric, str):
            self._say(
                f"{class_name(tune_object)} goes by {metric}. The winner is chosen by sweep.metric, {goal}."
            )
