"""Runs the sweep with Ray Tune, from a state rebuilt out of the journal.

`Tuner.restore` would empty ASHA's rungs and cannot add trials, so every start gets a fresh Tuner, and
nothing that Tune saves is ever read.
"""

import json
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.cluster import connection as cluster
from orchestrator.cluster.pool import JobHandle, perform
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.search import propose
from workers.contract.protocol import Segment, WorkResult
from workers.spec import Spec

Publisher = Callable[[TrialState], TrialState]

_REGISTRY_LOCK = threading.Lock()


class _SegmentSubmitter(tune.Trainable):
    """A trial as Tune sees it. It holds no CPU or GPU, so Tune cannot starve the workers."""

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stops = iter(new_config["stops"])
        return True

    def step(self) -> dict[str, Any]:
        segment = Segment(self.config["trial"], json.loads(self.config["params"]), next(self._stops))
        return {"outcome": perform(self.config["line"], segment)}


def registered_trainable() -> str:
    """Its name. Given the class, each Tuner would register it, and Tune's registry is not thread-safe."""
    name = "orchestrator-segments"
    place = tune.PlacementGroupFactory([{"memory": 2**20}], bundle_label_selector=[cluster.this_node()])
    trainable = tune.with_resources(_SegmentSubmitter, place)
    with _REGISTRY_LOCK:
        tune.register_trainable(name, trainable)
    return name


class _Silent(tune.ProgressReporter):
    """In a notebook, Tune's own reporter clears the cell, even when it has been told to say nothing."""

    def should_report(self, trials: Any, done: bool = False) -> bool:
        return False


class _Unsaved:
    """Tune pickles its searcher and scheduler, whose real state is the journal."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _JournalSearcher(_Unsaved, Searcher):
    """Keeps one trial under way for each group that the job has just now."""

    def __init__(
        self, spec: Spec, journal: Journal, referee: EarlyStopper, line: JobHandle, clock: TimeBudget
    ) -> None:
        super().__init__()
        self._spec, self._journal, self._referee, self._line, self._clock = (
            spec,
            journal,
            referee,
            line,
            clock,
        )
        self._unfinished = [state for state in journal.trials.values() if state.status == "running"]
        self._live: set[str] = set()

    def suggest(self, trial_id: str) -> Any:
        if len(self._live) >= max(1, self._line.working):
            return None
        if not (self._line.is_open() and (state := self._next_trial())):
            return Searcher.FINISHED
        self._live.add(trial_id)
        stops = [stop for stop in self._referee.schedule(state).stops if stop > len(state.history)]
        return {
            "trial": state.id,
            "params": json.dumps(state.params),
            "stops": stops,
            "line": self._line.address,
        }

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._live.discard(trial_id)

    def _next_trial(self) -> TrialState | None:
        if self._unfinished:
            return self._unfinished.pop(0)
        states = list(self._journal.trials.values())
        if self._clock.is_up and states:
            return None
        params = propose(self._spec, states)
        return None if params is None else self._journal.record_suggestion(params)


class _JournalScheduler(_Unsaved, FIFOScheduler):
    def __init__(
        self, journal: Journal, referee: EarlyStopper, clock: TimeBudget, publish: Publisher
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._journal, self._referee, self._clock, self._publish = journal, referee, clock, publish

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        outcome: WorkResult = result["outcome"]
        if outcome.abandoned:
            return TrialScheduler.STOP
        state = self._referee.judge(self._journal.trials[trial.config["trial"]], outcome)
        if state.status == "running" and self._clock.is_up:
            state = replace(state, status="stopped", cut_short=True)
        if state.status != "running":
            state = self._publish(state)  # first, so that a trial which the journal calls ended has its files
        self._journal.record_report(state)
        return TrialScheduler.CONTINUE if state.status == "running" else TrialScheduler.STOP


def run_sweep(
    spec: Spec, rows: int, journal: Journal, line: JobHandle, clock: TimeBudget, publish: Publisher
) -> None:
    """Returns when no trial or no time is left, or the line has closed."""
    referee = EarlyStopper(spec, rows, journal)
    with tempfile.TemporaryDirectory(prefix="orchestrator-tune-") as scratch:
        tune.Tuner(
            registered_trainable(),
            tune_config=tune.TuneConfig(
                search_alg=_JournalSearcher(spec, journal, referee, line, clock),
                scheduler=_JournalScheduler(journal, referee, clock, publish),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=line.key,
                storage_path=scratch,
                verbose=0,
                progress_reporter=_Silent(),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
