"""Keeps a run's lasting record in step with its journal: result.json, the winner and the trackers."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from orchestrator.dataprep.cache import DataSummary
from orchestrator.driver.publish import publish_winner, publish_winners_spec, summarize
from orchestrator.filenames import RESULT
from orchestrator.results import Run
from orchestrator.run_folder.folder import read_result
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.lock import CANCEL
from orchestrator.run_folder.result import RunResult
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.bootstrap import with_gaps
from orchestrator.sweep.findings import findings
from orchestrator.sweep.planner import next_trials
from orchestrator.tracking import Tracker
from orchestrator.tracking.registry import registered_before
from orchestrator.tracking.reporter import reporters
from orchestrator.tracking.sync import PARENT
from workers.contract.eval_sets import read_summaries
from workers.contract.protocol import Steps
from workers.errors import StoreError
from workers.spec import Spec
from workers.storage import Folder

Note = Callable[[str], None]


class Recorder:
    """While a run trains, call `tracker.start`, `update` and `finish`. Alone, `finish` syncs a stored run."""

    def __init__(
        self,
        folder: Folder,
        run_id: str,
        spec: Spec,
        data: DataSummary,
        journal: Journal,
        note: Note,
        only_mlflow: bool = False,
    ) -> None:
        self._folder, self._spec, self._data, self._journal = folder, spec, data, journal
        self._earlier = self._written = read_result(folder)
        self._sets = read_summaries(folder) or (self._earlier.sets if self._earlier else {})
        self._was_cancelled = folder.has(CANCEL)  # which stays until a driver locks the folder
        self.tracker = Tracker(folder, spec, run_id, self._earlier, note)
        self._reporters = [] if only_mlflow else reporters(folder, spec, run_id, note)

    def result(self) -> RunResult:
        result = summarize(self._folder, self._spec, self._data, self._journal)
        result = self._with_mlflow_ids(replace(result, sets=self._sets))
        version = registered_before(self._earlier, self._spec.tracking.register, result.best)
        return replace(result, registered_model=version)  # which an outage must not make it forget

    def update(self, steps: Callable[[], Steps]) -> None:
        result = self._write(self.result())  # before the steps are read, so that they cover all that it names
        self.tracker.sync_soon(result, so_far := steps())
        for reporter in self._reporters:
            reporter.sync_soon(result, so_far)

    def finish(
        self,
        status: str,
        error: str | None = None,
        steps: Steps | None = None,
        interrupted: threading.Event | None = None,
    ) -> Run:
        """Stores the final result, and then waits for the trackers. `steps` defaults to the journal's."""
        with ExitStack() as stack:
            for reporter in self._reporters:
                stack.callback(reporter.close)
            result = self._store_final(status, error)
            steps = steps or {trial.id: trial.history for trial in self._journal.trials.values()}
            must_stop = partial(self._must_stop, interrupted)
            for reporter in self._reporters:
                reporter.sync_soon(result, steps)
            run = self._finish_mlflow(result, steps, must_stop)
            for reporter in self._reporters:
                reporter.wait(lambda: status == "interrupted" or must_stop())
            return run

    def _store_final(self, status: str, error: str | None) -> RunResult:
        trials, job = list(self._journal.trials.values()), self._data.plan(self._spec)
        out_of_time = TimeBudget(self._folder, self._spec).is_up and (
            any(trial.cut_short for trial in trials) or bool(next_trials(job, trials, out_of_time=False))
        )
        result = with_gaps(replace(self.result(), status=status, error=error, out_of_time=out_of_time))
        publish_winner(self._folder, self._spec, result)
        if result.best and status == "finished":
            winner = self._journal.trials[result.best.id]
            publish_winners_spec(self._folder, self._spec, self._data, winner)
            result = replace(result, findings=findings(job, trials, winner, out_of_time))
        return self._write(result)

    def _finish_mlflow(self, result: RunResult, steps: Steps, must_stop: Callable[[], bool]) -> Run:
        registration = self.tracker.finish(result, steps, must_stop)
        result = self._with_mlflow_ids(
            replace(result, registered_model=registration.uri or result.registered_model)
        )
        if registration.note:
            result = replace(result, findings=[*result.findings, registration.note])
        if registration.error:
            result = replace(result, publish_errors={"tracking.register": registration.error})
        return Run.of(self._write(result))

    def _must_stop(self, interrupted: threading.Event | None) -> bool:
        with suppress(StoreError):
            if not self._was_cancelled and self._folder.has(CANCEL):
                return True
        return bool(interrupted and interrupted.is_set())

    def _write(self, result: RunResult) -> RunResult:
        if result != self._written:
            self._folder.write_json(RESULT, result.to_dict())
            self._written = result
        return result

    def _with_mlflow_ids(self, run: RunResult) -> RunResult:
        ids = self.tracker.ids
        trials = {trial.id: replace(trial, mlflow_run_id=ids.get(trial.id)) for trial in run.trials}
        best, smallest = (trials[trial.id] if trial else None for trial in (run.best, run.smallest_tied))
        run = replace(run, trials=list(trials.values()), best=best, smallest_tied=smallest)
        return replace(run, mlflow_run_id=ids.get(PARENT))
