"""One job on the pool: evaluate the untrained model, sweep and generate samples, recording all the while."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from orchestrator.cluster.connection import ray_thread
from orchestrator.cluster.pool import JobAllocation
from orchestrator.dataprep.cache import Prepared
from orchestrator.dataprep.eval_sets import EncodedSet
from orchestrator.dataprep.inputs import Inputs
from orchestrator.driver.eval_sets import store_sets
from orchestrator.driver.publish import publish_trial
from orchestrator.driver.recorder import Recorder
from orchestrator.driver.request import Request, RunOutcome
from orchestrator.driver.resume import forget_stale_samples, take_over_steps, trials_to_reopen
from orchestrator.driver.step_sink import StepSink
from orchestrator.inference.settings import write_settings
from orchestrator.reporting.formatting import scores_line
from orchestrator.reporting.progress import JobProgress
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.lock import CANCEL, Cancelled, cancellation
from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.run_folder.trained_rows import record_trained_rows
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.findings import lost_weights
from orchestrator.sweep.planner import is_race, trials_left
from orchestrator.sweep.retention import trim_checkpoints
from orchestrator.sweep.tune_objects.relay import Relay
from orchestrator.sweep.tuner import SweepRun, run_sweep
from workers.contract.protocol import Baseline, GenerateSamples
from workers.contract.work_queue import QueueStatus, WorkQueue
from workers.errors import InputError, OrchestratorError, RunError, as_store_error, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")
TICK_SECONDS = 0.25
_LONG_WAIT_SECONDS = 5  # for the metrics, after which progress names them
_REMOTE_CANCEL_SECONDS = 2  # between looks, since an object store charges for each request


@dataclass(eq=False)
class JobRunner:
    """Runs a job on two threads: `_train` submits its work, and `_supervise` polls, records and cancels."""

    request: Request
    inputs: Inputs
    data: Prepared
    allocation: JobAllocation
    progress: JobProgress
    log: Path
    sets: list[EncodedSet]  # that the run folder lacks
    outcome: Future[RunOutcome] = field(default_factory=Future)
    _stage: str = ""
    _next_cancel_check: float = 0.0
    _recorded_version: tuple[int, int] | None = None
    _counted_state: tuple[int, bool] | None = None
    _trials_left: int = 0

    def start(self, interrupted: threading.Event) -> None:
        self.outcome = _in_background(partial(self._run, interrupted))

    def _run(self, interrupted: threading.Event) -> RunOutcome:
        try:
            self._open_run()
            try:
                self._supervise(interrupted)
            except Exception as error:
                failure = user_error(error, self.log)
                if isinstance(error, Cancelled) or interrupted.is_set():
                    self._finish(interrupted, "interrupted")
                else:
                    self._finish(interrupted, "failed", str(failure))
                return failure
            return self._finish(interrupted, "finished")
        except Exception as error:
            return user_error(error, self.log)
        finally:
            self.progress.end()
            self.allocation.close()

    def _open_run(self) -> None:
        spec, folder = self.request.spec, self.request.folder
        self._journal = Journal(folder)
        self._budget = TimeBudget(folder, spec)
        for trial in trials_to_reopen(folder, spec, self._journal, self._budget):
            self._journal.record_reopening(replace(trial, cut_short=False))
        forget_stale_samples(folder, spec, self._journal)
        commits = self.request.commits | self.inputs.commits
        model, contents = self.inputs.spec.model, self.request.contents
        identity = start_run(folder, spec, model.revision, contents, commits, model.template_date)
        record_trained_rows(folder, spec, self.data)
        store_sets(self.request, self.sets, self.data.shared, self.progress.note)
        write_settings(folder, self.inputs, self.request.sources, self.data.shared, self.data.labels)
        summary = self.data.summary
        self._plan = summary.plan(spec, self.inputs.hidden_size)
        self._sink = StepSink(folder, self._plan, self._journal, self.progress)
        self._recorder = Recorder(folder, identity.id, spec, summary, self._journal, self.progress.note)
        self._recorder.tracker.start()

    def _finish(self, interrupted: threading.Event, status: str, error: str | None = None) -> RunOutcome:
        run = self._recorder.finish(status, error, self._sink.steps(), interrupted)
        self._sink.finish(status)
        return run

    def _supervise(self, interrupted: threading.Event) -> None:
        """Starts training once a group is up. Returns or raises once the job's groups have left it."""
        training: Future[None] | None = None
        cancelled = False
        try:
            while True:
                cancelled = cancelled or interrupted.is_set() or self._cancel_requested()
                if cancelled or (training and training.done()):
                    self.allocation.close()
                status = self._poll()
                if status.is_open and status.working and not training:
                    training = _in_background(self._train)
                if not (status.is_open or status.working or (training and not training.done())):
                    break
                time.sleep(TICK_SECONDS)
        except Exception:
            self.allocation.close()
            # Nothing may write to the folder once it is unlocked. Polling ends a metric that hangs.
            while training and wait([training], TICK_SECONDS).not_done:
                self.allocation.poll(0)
            raise
        self._poll()
        if cancelled:
            raise cancellation(self.request.folder)
        if status.failure:
            raise status.failure
        assert training
        training.result()

    def _train(self) -> None:
        """Does each part that the journal does not have yet. Returns early if the queue closes."""
        spec, journal, queue = self.inputs.spec, self._journal, self.allocation.queue
        if journal.baseline is None and not self._evaluate(Baseline(), journal.record_baseline):
            return
        lacks_base = spec.model.adapter and journal.base is None
        if lacks_base and not self._evaluate(Baseline(without_adapter=True), journal.record_base):
            return
        self._stage = "Training"
        folder, plan = self.request.folder, self._plan
        trim, take_over = partial(trim_checkpoints, folder, plan), partial(take_over_steps, folder, journal)
        stopper, budget = EarlyStopper(plan, journal), self._budget
        relay = Relay(self.request.tune, plan, journal, folder, self.progress.line)
        run_sweep(
            SweepRun(plan, journal, stopper, self.allocation, budget, self._publish, trim, take_over, relay)
        )
        if not queue.call(WorkQueue.is_open):
            return
        best = _winner(self._recorder.result())
        if is_race(plan) and not self._budget.is_up:
            for trial in journal.trials.values():
                trim(trial, run_is_over=True)
        if spec.eval.samples and self.data.eval.rows:
            self._generate_samples(best)

    def _evaluate(self, item: Baseline, record: Callable[[dict[str, float | None]], None]) -> bool:
        """Scores an untrained model, and returns whether that was done before the queue closed."""
        self._stage = "Evaluating the " + ("base model" if item.without_adapter else "model before training")
        result = self.allocation.queue.run(item)
        if result.error:
            raise result.error
        if not result.abandoned:
            record(result.scores)
        if result.scores:
            label = "Without model.adapter" if item.without_adapter else "Before training"
            self.progress.note(f"{label}: {scores_line(result.scores)}")
        return not result.abandoned

    def _publish(self, state: TrialState) -> TrialState:
        spec = self.inputs.spec
        published = publish_trial(self.request.folder, spec, self.inputs.processor, state)
        if published.lost != state.lost:
            self.progress.note(lost_weights(spec, published))
        return published

    def _generate_samples(self, best: Trial) -> None:
        self._stage = "Generating sample completions"
        items = {None: GenerateSamples({}, None), best.id: GenerateSamples(best.params, best.path)}
        for trial, item in items.items():
            if trial not in self._journal.samples:
                result = self.allocation.queue.run(item)
                if result.error:
                    self.progress.note(f"There are no sample completions: {result.error}")
                if result.error or result.abandoned:
                    return
                self._journal.record_samples(trial, result.samples)

    def _cancel_requested(self) -> bool:
        if time.monotonic() < self._next_cancel_check:
            return False
        if self.request.folder.is_remote:
            self._next_cancel_check = time.monotonic() + _REMOTE_CANCEL_SECONDS
        return self.request.folder.has(CANCEL)

    def _poll(self) -> QueueStatus:
        """Tells the queue how many trials are left, spends the time budget, and records what is new."""
        state = len(self._journal), self._budget.is_up
        if state != self._counted_state:
            trials, groups = list(self._journal.trials.values()), self.allocation.placement.groups
            self._counted_state, self._trials_left = state, trials_left(self._plan, trials, state[1], groups)
        status = self.allocation.poll(self._trials_left)
        self._budget.tick(status.working > 0, self._sink.seconds_to_decay)
        if self._budget.is_up:
            self.allocation.queue.call(WorkQueue.wrap_up)
        for note in status.notes:
            self.progress.note(note)
        version = len(self._journal), len(self._recorder.tracker.ids)
        if status.steps or version != self._recorded_version:
            self._recorded_version = version
            self._sink.update(status.steps, self._budget.seconds_left)
            self._recorder.update(self._sink.steps)
        if long_waits := [wait.what for wait in status.waits if wait.seconds > _LONG_WAIT_SECONDS]:
            self.progress.stage(f"Waiting for {long_waits[0]} to return")
        elif status.is_open:
            self.progress.stage(self._stage if status.working else _awaited(self.allocation))
        return status


def _awaited(allocation: JobAllocation) -> str:
    """Describes what a job with no group up is waiting for."""
    placement = allocation.placement
    if allocation.lacks_nodes_since:
        return f"Waiting for the cluster to grow, for {placement.describe(placement.min_groups or 1)}"
    if allocation.held is None or not allocation.wanted:
        return ""
    action = "Starting" if allocation.held else "Waiting for room for"
    return f"{action} {placement.describe(allocation.held or 1)}"


def _winner(result: RunResult) -> Trial:
    if any(trial.status == "running" for trial in result.trials):
        raise RunError("Ray Tune lost a trial. The same command resumes it.")
    if result.best:
        return result.best
    if failed := next((trial for trial in result.trials if trial.error), None):
        opening = "No trial ended well. " if len(result.trials) > 1 else ""
        raise RunError(f"{opening}Trial {failed.id} failed: {failed.error}")
    raise RunError("Training diverged in every trial: a loss or gradient was not finite. Lower train.lr.")


def _in_background(function: Callable[[], T]) -> Future[T]:
    """Calls a function on a thread of its own. On the main one, Tune would swallow Ctrl-C."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    ray_thread(call).start()
    return future


def user_error(error: Exception, log: Path) -> OrchestratorError:
    """Converts any error to a short one for the user. The traceback goes to the log."""
    if isinstance(error, InputError | Cancelled):
        return error
    logger.error("The run failed", exc_info=error)
    cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
    if isinstance(error, OSError):
        cause += ". No trial has failed, and the same command goes on from the last checkpoint."
    return as_store_error(error, str(log.parent)) or RunError(f"{cause}\nDetails are in {log}.")
