"""Runs the sweep with Ray Tune, from a state rebuilt out of the journal.

`Tuner.restore` would empty ASHA's rungs and cannot add trials, so every start gets a fresh Tuner, and
nothing that Tune saves is ever read.
"""

import json
import tempfile
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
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
from orchestrator.sweep.planner import next_trials
from orchestrator.sweep.tune_objects.relay import Relay
from workers.contract.checkpoint import Checkpoints
from workers.contract.plan import Plan
from workers.contract.protocol import Segment, StepRecord, WorkResult
from workers.contract.schedule import Schedule
from workers.contract.work_queue import WorkQueue
from workers.runtime.ray_entry import DispatcherClient, QueueClient

_REGISTRY_LOCK = threading.Lock()


@dataclass(frozen=True)
class SweepRun:
    plan: Plan
    journal: Journal
    stopper: EarlyStopper
    allocation: JobAllocation
    budget: TimeBudget
    publish: Callable[[TrialState], TrialState]  # writes an ended trial's files
    trim: Callable[[TrialState], None]  # deletes the checkpoints that it then no longer needs
    take_over: Callable[[TrialState], list[StepRecord]]  # gives a new trial the steps that another has done
    relay: Relay  # to the user's own Tune objects

    def record(self, state: TrialState, result: WorkResult) -> TrialState:
        """Decides on a trial's new steps, and records both."""
        state = self.relay.decide(self.stopper.decide(state, result, self.budget.is_up))
        if state.status != "running":
            state = self.publish(state)  # first, so that an ended trial in the journal has its files
        self.journal.record_report(state)
        if state.status != "running":
            self.trim(state)
        self.relay.update()
        return state


class _SegmentSubmitter(tune.Trainable):
    """A trial as Tune sees it. It holds no CPU or GPU, so Tune cannot starve the workers."""

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._schedule = Schedule(**json.loads(new_config["schedule"]))
        self._stops = (stop for stop in self._schedule.stops if stop > new_config["done"])
        return True

    def step(self) -> dict[str, Any]:
        params = json.loads(self.config["params"])
        segment = Segment(self.config["trial"], params, next(self._stops), self._schedule)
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
    """Resumes unfinished trials and then asks for more, one for each group that the job has just now."""

    def __init__(self, sweep: SweepRun) -> None:
        super().__init__()
        self._sweep = sweep
        self._running: dict[str, str] = {}  # our ids, by Tune's
        self._lost: set[str] = set()  # to an error inside Tune, which would only happen again

    def suggest(self, trial_id: str) -> Any:
        queue = self._sweep.allocation.queue
        if len(self._running) >= max(1, self._sweep.allocation.working):
            return None
        if not (queue.call(WorkQueue.is_open) and (state := self._next_trial())):
            return None if self._running else Searcher.FINISHED  # a result may call for another trial
        self._running[trial_id] = state.id
        self._sweep.relay.start(state)
        self._note_lost_steps(state)
        schedule = json.dumps(asdict(state.schedule_in(self._sweep.plan)))
        trial = {"trial": state.id, "params": json.dumps(state.params), "schedule": schedule}
        return trial | {"done": len(state.history), "dispatcher": queue.dispatcher.name, "queue": queue.key}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if (trial := self._running.pop(trial_id, None)) and error:
            self._lost.add(trial)

    def _note_lost_steps(self, state: TrialState) -> None:
        allocation, done = self._sweep.allocation, len(state.history)
        if done and (saved := max(Checkpoints(allocation.job.trials / state.id).steps(), default=0)) < done:
            cause = f"The checkpoint of {state.id} at step {done} is gone"
            allocation.queue.note(f"{cause}, so it trains again from step {saved + 1}.")

    def _next_trial(self) -> TrialState | None:
        sweep, journal = self._sweep, self._sweep.journal
        states, taken = list(journal.trials.values()), {*self._running.values(), *self._lost}
        for state in states:
            if state.status == "running" and state.id not in taken:
                return state
        groups, searcher = sweep.allocation.working, sweep.relay.searcher
        for state in next_trials(sweep.plan, states, sweep.budget.is_up, groups, searcher):
            if not state.id:
                new = journal.record_suggestion(state.params, state.schedule, state.pause_at)
                sweep.relay.start(new)
                if history := sweep.take_over(new):
                    sweep.record(new, WorkResult(history=history))
                return self._next_trial()
            if state.id not in taken:
                return journal.record_reopening(state)
        return None


class _JournalScheduler(NotCheckpointed, FIFOScheduler):
    """Decides on each segment's result, and records both before Tune acts on the decision."""

    def __init__(self, sweep: SweepRun) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sweep = sweep

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        sweep, segment = self._sweep, result["segment"]
        if segment.abandoned:
            return TrialScheduler.STOP
        before = sweep.journal.trials[trial.config["trial"]]
        state = sweep.record(before, segment)
        # Tune's trial has the stops that it began with. If they no longer hold, the searcher starts another.
        schedule = before.schedule_in(sweep.plan)
        goes_on = (
            state.status == "running" and state.schedule == schedule and len(state.history) in schedule.stops
        )
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP


class _LoopCallback(NotCheckpointed, tune.Callback):
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        self._relay.callbacks.on_step("on_step_begin", iteration)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._relay.callbacks.on_step("on_step_end", iteration)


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
    with tempfile.TemporaryDirectory(prefix="orchestrator-tune-") as scratch, sweep.relay:
        run_config = tune.RunConfig(
            name,
            scratch,
            verbose=0,
            progress_reporter=_Silent(),
            checkpoint_config=no_checkpoint,
            callbacks=[_LoopCallback(sweep.relay)],
        )
        try:
            tune.Tuner(registered_trainable(), tune_config=tune_config, run_config=run_config).fit()
        except tune.TuneError as error:
            raise _unwrapped(error) from None


def _unwrapped(error: BaseException) -> BaseException:
    """Returns the searcher's or scheduler's own error, which Tune wraps in the text of its traceback."""
    return _unwrapped(error.__context__) if isinstance(error, tune.TuneError) and error.__context__ else error
