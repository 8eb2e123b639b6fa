"""Runs the sweep with Ray Tune, from a state rebuilt out of the journal.

`Tuner.restore` would empty ASHA's rungs and cannot add trials, so every start gets a fresh Tuner, and
nothing that Tune saves is ever read.
"""

import json
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.cluster import connection as cluster
from orchestrator.cluster.pool import JobAllocation
from orchestrator.cluster.ray_compat import NotCheckpointed
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.search import propose
from workers.contract.protocol import Segment, WorkResult
from workers.contract.work_queue import WorkQueue
from workers.runtime.ray_entry import DispatcherClient, QueueClient
from workers.spec import Spec

_REGISTRY_LOCK = threading.Lock()


@dataclass(frozen=True)
class SweepRun:
    spec: Spec
    journal: Journal
    stopper: EarlyStopper
    allocation: JobAllocation
    budget: TimeBudget
    publish: Callable[[TrialState], TrialState]  # writes an ended trial's files


class _SegmentSubmitter(tune.Trainable):
    """A trial as Tune sees it. It holds no CPU or GPU, so Tune cannot starve the workers."""

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stops = iter(new_config["stops"])
        return True

    def step(self) -> dict[str, Any]:
        segment = Segment(self.config["trial"], json.loads(self.config["params"]), next(self._stops))
        dispatcher = DispatcherClient(name := self.config["dispatcher"], ray.get_actor(name))
        return {"segment": QueueClient(dispatcher, self.config["queue"]).run(segment)}


def registered_trainable() -> str:
    """Registers the trainable under a lock, which Tune's registry lacks, and returns its name."""
    name = "orchestrator-segments"
    place = tune.PlacementGroupFactory([{"memory": 2**20}], bundle_label_selector=[cluster.this_node()])
    with _REGISTRY_LOCK:
        tune.register_trainable(name, tune.with_resources(_SegmentSubmitter, place))
    return name


class _Silent(tune.ProgressReporter):
    """A reporter that prints nothing. Tune's own clears a notebook's cell, even at verbosity 0."""

    def should_report(self, trials: Any, done: bool = False) -> bool:
        return False


class _JournalSearcher(NotCheckpointed, Searcher):
    """Resumes unfinished trials and then proposes new ones, one for each group that the job has just now."""

    def __init__(self, sweep: SweepRun) -> None:
        super().__init__()
        self._sweep = sweep
        self._unfinished = [state for state in sweep.journal.trials.values() if state.status == "running"]
        self._running: set[str] = set()

    def suggest(self, trial_id: str) -> Any:
        queue = self._sweep.allocation.queue
        if len(self._running) >= max(1, self._sweep.allocation.working):
            return None
        if not (queue.call(WorkQueue.is_open) and (state := self._next_trial())):
            return Searcher.FINISHED
        self._running.add(trial_id)
        stops = [stop for stop in self._sweep.stopper.schedule(state).stops if stop > len(state.history)]
        address = {"dispatcher": queue.dispatcher.name, "queue": queue.key}
        return address | {"trial": state.id, "params": json.dumps(state.params), "stops": stops}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._running.discard(trial_id)

    def _next_trial(self) -> TrialState | None:
        if self._unfinished:
            return self._unfinished.pop(0)
        states = list(self._sweep.journal.trials.values())
        if self._sweep.budget.is_up and states:
            return None
        params = propose(self._sweep.spec, states)
        return None if params is None else self._sweep.journal.record_suggestion(params)


class _JournalScheduler(NotCheckpointed, FIFOScheduler):
    """Decides on each segment's result, and records both before Tune acts on the decision."""

    def __init__(self, sweep: SweepRun) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sweep = sweep

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        segment: WorkResult = result["segment"]
        if segment.abandoned:
            return TrialScheduler.STOP
        state = self._sweep.stopper.decide(self._sweep.journal.trials[trial.config["trial"]], segment)
        if state.status == "running" and self._sweep.budget.is_up:
            state = replace(state, status="stopped", cut_short=True)
        if state.status != "running":
            state = self._sweep.publish(state)  # first, so that an ended trial in the journal has its files
        self._sweep.journal.record_report(state)
        return TrialScheduler.CONTINUE if state.status == "running" else TrialScheduler.STOP


def run_sweep(sweep: SweepRun) -> None:
    """Runs trials until none or no time is left, or the job's queue has closed."""
    tune_config = tune.TuneConfig(
        search_alg=_JournalSearcher(sweep),
        scheduler=_JournalScheduler(sweep),
        num_samples=-1,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: str(trial.trial_id),
    )
    name, no_checkpoint = sweep.allocation.queue.key, tune.CheckpointConfig(checkpoint_at_end=False)
    with tempfile.TemporaryDirectory(prefix="orchestrator-tune-") as scratch:
        run_config = tune.RunConfig(
            name, scratch, verbose=0, progress_reporter=_Silent(), checkpoint_config=no_checkpoint
        )
        tune.Tuner(registered_trainable(), tune_config=tune_config, run_config=run_config).fit()
