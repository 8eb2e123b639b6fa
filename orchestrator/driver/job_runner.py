"""One job on the pool: evaluate the base, sweep, answer a few prompts, and keep the record all the while."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

from orchestrator.cluster.pool import JobHandle
from orchestrator.cluster.work_queue import QueueStatus
from orchestrator.dataprep.cache import Prepared
from orchestrator.dataprep.inputs import Inputs
from orchestrator.driver.publish import publish_trial
from orchestrator.driver.recorder import Recorder, trials_to_reopen
from orchestrator.driver.request import Request, RunOutcome
from orchestrator.inference.load import write_settings
from orchestrator.reporting.progress import JobProgress
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.lock import CANCEL, Cancelled
from orchestrator.run_folder.result import RunResult
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.tuner import run_sweep
from orchestrator.text import scores_line
from workers.contract.protocol import Baseline, GenerateSamples
from workers.errors import InputError, OrchestratorError, RunError, first_line, store_fault
from workers.sections.sweep import trial_count
from workers.storage import Folder

logger = logging.getLogger(__name__)

T = TypeVar("T")
TICK_SECONDS = 0.25
_RECORD_SECONDS = 5
_LOOK_SECONDS = 2  # an object store charges for each request


class JobRunner:
    def __init__(
        self,
        request: Request,
        inputs: Inputs,
        data: Prepared,
        line: JobHandle,
        display: JobProgress,
        log: Path,
    ) -> None:
        self.folder, self.line = request.folder, line
        self.ending: Future[RunOutcome] = Future()
        self._request, self._inputs, self._data, self._display, self._log = (
            request,
            inputs,
            data,
            display,
            log,
        )
        self._interrupted = threading.Event()
        self._doing, self._next_look = "", 0.0

    def start(self, interrupted: threading.Event) -> None:
        self._interrupted = interrupted
        self.ending = _in_background(self._run)

    def wait_for_record(self) -> None:
        wait([self.ending], _RECORD_SECONDS)

    def _run(self) -> RunOutcome:
        try:
            self._begin()
            try:
                self._supervise()
            except Exception as error:
                stopped = isinstance(error, Cancelled) or self._interrupted.is_set()
                failure = explained(error, self._log)
                self._recorder.finish(*(("interrupted", None) if stopped else ("failed", str(failure))))
                return failure
            return self._recorder.finish("finished")
        except Exception as error:
            return explained(error, self._log)
        finally:
            self._display.end()
            self.line.close()

    def _begin(self) -> None:
        spec, folder = self._request.spec, self.folder
        self._journal, self._clock = Journal(folder), TimeBudget(folder, spec)
        for trial in trials_to_reopen(folder, spec, self._journal, self._clock):
            self._journal.record_reopening(trial)
        commit = self._inputs.spec.model.revision
        identity = start_run(folder, spec, commit, self._request.contents)
        write_settings(folder, self._inputs, self._request.sources)
        self._recorder = Recorder(folder, identity, spec, self._data.summary, self._journal, self._display)

    def _supervise(self) -> None:
        """Returns or raises once the job's groups have left it."""
        work: Future[None] | None = None
        cancelled = False
        try:
            while True:
                cancelled = cancelled or self._interrupted.is_set() or self._is_asked_to_stop()
                if cancelled or (work and work.done()):
                    self.line.close()
                news = self._tick()
                if news.is_open and news.working and not work:
                    work = _in_background(self._work)
                if not (news.is_open or news.working or (work and not work.done())):
                    break
                time.sleep(TICK_SECONDS)
        except Exception:
            self.line.close()
            wait([work] if work else [])  # nothing may write to the folder once it is given up
            raise
        self._tick()
        if cancelled:
            raise _cancellation(self.folder)
        if news.failure:
            raise news.failure
        assert work
        work.result()

    def _is_asked_to_stop(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _LOOK_SECONDS * self.folder.is_remote
        return self.folder.has(CANCEL)

    def _tick(self) -> QueueStatus:
        states, line = list(self._journal.trials.values()), self.line
        unsuggested = 0 if self._clock.is_up else max(0, trial_count(self._request.spec.sweep) - len(states))
        news = line.take_news(unsuggested + sum(state.status == "running" for state in states))
        self._clock.tick(running=news.working > 0)
        if self._clock.is_up:
            line.wrap_up()
        self._recorder.update(news)
        if news.is_open and news.working:
            self._display.stage(self._doing)
        elif news.is_open and line.lacks_nodes_since:
            self._display.stage(
                f"Waiting for the cluster to grow, for {line.placement.of(line.placement.min_groups or 1)}"
            )
        elif news.is_open and line.held is not None and line.wanted:
            self._display.stage(
                f"{'Starting' if line.held else 'Waiting for room for'} {line.placement.of(line.held or 1)}"
            )
        return news

    def _work(self) -> None:
        """Each part skips what the journal already has. Returns early if the line closes."""
        spec, journal = self._inputs.spec, self._journal
        if journal.baseline is None:
            self._doing = "Evaluating the starting model"
            outcome = self.line.perform(Baseline())
            if outcome.error:
                raise outcome.error
            if outcome.abandoned:
                return
            journal.record_baseline(outcome.scores)
            if outcome.scores:
                self._display.note(f"Before training: {scores_line(outcome.scores)}")
        self._doing = "Training"
        on_end = partial(publish_trial, self.folder, spec, self._inputs.processor)
        run_sweep(spec, self._data.train.rows, journal, self.line, self._clock, on_end)
        if not self.line.is_open():
            return
        result = self._recorder.result()
        if result.best is None or any(trial.status == "running" for trial in result.trials):
            raise _no_winner(result)
        if spec.eval.samples and self._data.eval.rows:
            self._doing = "Answering held-out prompts"
            self._answer(
                {
                    None: GenerateSamples({}, None),
                    result.best.id: GenerateSamples(result.best.params, result.best.path),
                }
            )

    def _answer(self, tasks: dict[str | None, GenerateSamples]) -> None:
        for trial, task in tasks.items():
            if trial not in self._journal.answers:
                outcome = self.line.perform(task)
                if outcome.error:
                    self._display.note(f"There are no sample answers: {outcome.error}")
                if outcome.error or outcome.abandoned:
                    return
                self._journal.record_samples(trial, outcome.samples)


def _in_background(function: Callable[[], T]) -> Future[T]:
    """On a thread that does not hold up the process's exit. Tune would swallow Ctrl-C on the main one."""
    done: Future[T] = Future()

    def guarded() -> None:
        try:
            done.set_result(function())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=guarded, daemon=True).start()
    return done


def check_not_cancelled(folder: Folder) -> None:
    if folder.has(CANCEL):
        raise _cancellation(folder)


def _cancellation(folder: Folder) -> Cancelled:
    return Cancelled(f"{folder.path} was cancelled. Run the same command to resume.")


def _no_winner(result: RunResult) -> RunError:
    if any(trial.status == "running" for trial in result.trials):
        return RunError("Ray Tune lost a trial. The same command resumes it.")
    if failed := next((trial for trial in result.trials if trial.error), None):
        return RunError(
            f"{'No trial ended well. ' * (len(result.trials) > 1)}Trial {failed.id} failed: {failed.error}"
        )
    return RunError(
        "Training diverged in every trial: the loss or its gradient was not finite. Lower train.lr."
    )


def explained(error: Exception, log: Path) -> OrchestratorError:
    if isinstance(error, InputError | Cancelled):
        return error
    logger.error("The run failed", exc_info=error)
    if fault := store_fault(error, str(log.parent)):
        return fault
    cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
    return RunError(f"{cause}\nDetails are in {log}.")
