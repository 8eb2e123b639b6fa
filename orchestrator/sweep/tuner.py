"""Runs the sweep with Ray Tune, from a state rebuilt out of the journal.

`Tuner.restore` would empty ASHA's rungs and cannot add trials, so every start gets a fresh Tuner, and
nothing that Tune saves is ever read.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.pool import Pool, perform
from orchestrator.sweep.journal import Journal, TrialState
from orchestrator.sweep.search import propose
from workers.protocol import Outcome, Segment, has_diverged
from workers.schedule import Schedule
from workers.spec import Spec

_WHOLE_BUDGET = 100  # trials are compared at equal percentages of their own length
_FIRST_RUNG = 25


class Referee:
    """Decides what a segment's outcome means for its trial."""

    def __init__(self, spec: Spec, rows: int, journal: Journal) -> None:
        self._spec, self._rows = spec, rows
        self._asha = None
        self._entered: set[str] = set()
        if spec.sweep and spec.sweep.scheduler == "asha":
            self._asha = ASHAScheduler(
                "share", "score", "min", max_t=_WHOLE_BUDGET, grace_period=_FIRST_RUNG, reduction_factor=2
            )
        for trial, steps in journal.reports:
            state = journal.trials[trial]
            self.judge(state, Outcome(history=state.history[:steps]))

    def schedule(self, state: TrialState) -> Schedule:
        return Schedule(self._spec.with_params(state.params).train, self._rows)

    def judge(self, state: TrialState, outcome: Outcome) -> TrialState:
        if outcome.error:
            return replace(state, status="failed", error=str(outcome.error))
        state = replace(state, history=outcome.history)
        if has_diverged(state.history[-1]):
            return replace(state, status="diverged")
        if len(state.history) == self.schedule(state).steps:
            return replace(state, status="finished")
        return replace(state, status="stopped" if self._falls_behind(state) else "running")

    def _falls_behind(self, state: TrialState) -> bool:
        if self._asha is None:
            return False
        trial: Any = SimpleNamespace(trial_id=state.id)  # Tune's own ids change at every start
        controller: Any = None  # ASHA does not use it
        if state.id not in self._entered:
            self._entered.add(state.id)
            self._asha.on_trial_add(controller, trial)
        share = _WHOLE_BUDGET * len(state.history) / self.schedule(state).steps
        result = {"share": share, "score": state.score(self._spec.train.select)}
        return self._asha.on_trial_result(controller, trial, result) == TrialScheduler.STOP


class _SegmentSubmitter(tune.Trainable):
    """A trial as Tune sees it. It holds no CPU or GPU, so Tune cannot starve the workers."""

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stops = iter(new_config["stops"])
        return True

    def step(self) -> dict[str, Any]:
        segment = Segment(self.config["trial"], json.loads(self.config["params"]), next(self._stops))
        return {"outcome": perform(self.config["queue"], segment)}


class _Unsaved:
    """Tune pickles its searcher and scheduler, whose real state is the journal."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _JournalSearcher(_Unsaved, Searcher):
    def __init__(self, spec: Spec, journal: Journal, referee: Referee, pool: Pool) -> None:
        super().__init__()
        self._spec, self._journal, self._referee, self._pool = spec, journal, referee, pool
        self._unfinished = [state for state in journal.trials.values() if state.status == "running"]

    def suggest(self, trial_id: str) -> Any:
        if not self._pool.is_open():
            return Searcher.FINISHED
        if self._unfinished:
            state = self._unfinished.pop(0)
        elif (params := propose(self._spec, list(self._journal.trials.values()))) is not None:
            state = self._journal.record_suggestion(params)
        else:
            return Searcher.FINISHED
        stops = [stop for stop in self._referee.schedule(state).stops if stop > len(state.history)]
        return {
            "trial": state.id,
            "params": json.dumps(state.params),
            "stops": stops,
            "queue": self._pool.name,
        }

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class _JournalScheduler(_Unsaved, FIFOScheduler):
    def __init__(self, journal: Journal, referee: Referee, on_end: Callable[[TrialState], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._journal, self._referee, self._on_end = journal, referee, on_end

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        outcome: Outcome = result["outcome"]
        if outcome.abandoned:
            return TrialScheduler.STOP
        state = self._referee.judge(self._journal.trials[trial.config["trial"]], outcome)
        if state.status != "running":
            self._on_end(state)  # first, so that a trial which the journal calls ended has its files
        self._journal.record_report(state)
        return TrialScheduler.CONTINUE if state.status == "running" else TrialScheduler.STOP


def run_sweep(
    spec: Spec, rows: int, journal: Journal, pool: Pool, on_end: Callable[[TrialState], None]
) -> None:
    """Returns when no trial is left, or the pool has closed."""
    referee = Referee(spec, rows, journal)
    with tempfile.TemporaryDirectory(prefix="orchestrator-tune-") as scratch:
        tune.Tuner(
            tune.with_resources(_SegmentSubmitter, tune.PlacementGroupFactory([{"memory": 2**20}])),
            tune_config=tune.TuneConfig(
                search_alg=_JournalSearcher(spec, journal, referee, pool),
                scheduler=_JournalScheduler(journal, referee, on_end),
                num_samples=-1,
                max_concurrent_trials=pool.groups,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=pool.name,
                storage_path=scratch,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
