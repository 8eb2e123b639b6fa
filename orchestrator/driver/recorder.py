"""Keeps each view of a run in step with its journal: the lasting record, and the steps as they are taken."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from orchestrator.dataprep.cache import DataSummary
from orchestrator.driver.publish import publish_winner, summarize
from orchestrator.filenames import RESULT
from orchestrator.hub.metrics import MetricsUploader
from orchestrator.reporting.progress import JobProgress, TrialProgress
from orchestrator.results import Run
from orchestrator.run_folder.folder import read_result
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.live_metrics import LiveMetrics
from orchestrator.run_folder.result import RunResult
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.bootstrap import with_gaps
from orchestrator.tracking import Tracker
from orchestrator.tracking.sync import PARENT
from workers.contract.protocol import StepRecord, Steps
from workers.contract.schedule import Schedule
from workers.sections.sweep import trial_count
from workers.spec import Spec
from workers.storage import Folder

Note = Callable[[str], None]
_RECENT_STEPS = 10  # that a trial's speed is averaged over


class Recorder:
    """While a run trains, call `tracker.start`, `update` and `finish`. Alone, `finish` syncs a stored run."""

    def __init__(
        self, folder: Folder, run_id: str, spec: Spec, data: DataSummary, journal: Journal, note: Note
    ) -> None:
        self._folder, self._spec, self._data, self._journal = folder, spec, data, journal
        self._written = read_result(folder)
        self.tracker = Tracker(folder, spec, run_id, self._written, note)

    def result(self) -> RunResult:
        return self._with_mlflow_ids(summarize(self._folder, self._spec, self._data, self._journal))

    def update(self, steps: Callable[[], Steps]) -> None:
        result = self._write(self.result())  # before the steps are read, so that they cover all that it names
        self.tracker.sync_soon(result, steps())

    def finish(self, status: str, error: str | None = None, steps: Steps | None = None) -> Run:
        """Stores the final result, and only then waits for MLflow. `steps` defaults to the journal's."""
        trials = self._journal.trials.values()
        incomplete = any(trial.cut_short for trial in trials) or len(trials) < trial_count(self._spec.sweep)
        out_of_time = incomplete and TimeBudget(self._folder, self._spec).is_up
        result = with_gaps(replace(self.result(), status=status, error=error, out_of_time=out_of_time))
        publish_winner(self._folder, self._spec, result)
        self._write(result)
        model = self.tracker.finish(result, steps or {trial.id: trial.history for trial in trials})
        return Run.of(self._write(replace(self._with_mlflow_ids(result), registered_model=model)))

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


class StepSink:
    """Takes the steps that workers report, which the journal gets only at the end of each segment."""

    def __init__(self, run: Folder, spec: Spec, rows: int, journal: Journal, progress: JobProgress) -> None:
        self._spec, self._rows, self._journal, self._progress = spec, rows, journal, progress
        self._file = LiveMetrics(run)
        self._uploader = MetricsUploader(spec.hub, progress.note)
        self._reported: dict[str, dict[int, StepRecord]] = defaultdict(dict)  # by trial and step
        self._lengths: dict[str, int] = {}  # planned steps, by trial

    def steps(self) -> Steps:
        return {state.id: state.history + self._live(state) for state in self._journal.trials.values()}

    def update(self, reported: list[tuple[str, StepRecord]]) -> None:
        for trial, record in reported:
            self._reported[trial][record["step"]] = record
        states = self._journal.trials.values()
        rows = [self._row(state) for state in states]
        self._progress.trials(rows, max(len(rows), trial_count(self._spec.sweep)), self._spec.goal.metric)
        self._file.write({state.id: self._live(state) for state in states}, self._lengths)
        self._uploader.offer(self.steps())

    def finish(self, status: str) -> None:
        if status == "finished":
            self._file.clear()
        self._uploader.wait()

    def _live(self, state: TrialState) -> list[StepRecord]:
        """Returns the trial's steps that the journal lacks so far, and forgets the others."""
        live = {step: entry for step, entry in self._reported[state.id].items() if step > len(state.history)}
        self._reported[state.id] = live
        return list(live.values())

    def _row(self, state: TrialState) -> TrialProgress:
        if state.id not in self._lengths:
            self._lengths[state.id] = Schedule(self._spec.with_params(state.params).train, self._rows).steps
        recent = (state.history[-_RECENT_STEPS:] + self._live(state))[-_RECENT_STEPS:]
        seconds = sum(record["seconds"] for record in recent)
        return TrialProgress(
            id=state.id,
            params=state.params,
            status=state.status,
            step=recent[-1]["step"] if recent else 0,
            steps=self._lengths[state.id],
            loss=recent[-1]["loss"] if recent else None,
            score=state.scores(self._spec).get(self._spec.goal.metric),
            tokens_per_second=sum(record["tokens"] for record in recent) / seconds if recent else None,
            step_seconds=seconds / len(recent) if recent else None,
        )
