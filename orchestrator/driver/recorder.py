"""Keeps a run's views in step with its journal: result.json, MLflow and the terminal."""

from dataclasses import replace

from orchestrator.cluster.work_queue import QueueStatus
from orchestrator.dataprep.summary import DataSummary
from orchestrator.driver.publish import publish_winner, summarize, with_mlflow_ids
from orchestrator.driver.request import Request
from orchestrator.filenames import RESULT
from orchestrator.hub.metrics import MetricsUploader
from orchestrator.reporting.progress import JobProgress, TrialProgress
from orchestrator.results import Run
from orchestrator.run_folder.folder import Identity, read_identity, read_result, read_spec, write_spec
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.live_metrics import LiveSteps
from orchestrator.run_folder.result import RunResult
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.bootstrap import with_gaps
from orchestrator.sweep.search import propose
from orchestrator.tracking import Tracker
from workers.contract.protocol import StepRecord
from workers.contract.schedule import Schedule
from workers.sections.sweep import trial_count, trial_limit
from workers.spec import Spec
from workers.storage import Folder

_RECENT_STEPS = 10


class Recorder:
    def __init__(
        self,
        folder: Folder,
        identity: Identity,
        spec: Spec,
        data: DataSummary,
        journal: Journal,
        progress: JobProgress,
    ) -> None:
        self._folder, self._spec, self._data = folder, spec, data
        self._journal, self._progress = journal, progress
        self._written = read_result(folder)
        self._tracker = Tracker(folder, spec, identity.id, self._written, progress.note)
        self._live: dict[str, dict[int, StepRecord]] = {}  # steps that the journal does not have yet
        self._shown, self._uploader = LiveSteps(folder), MetricsUploader(spec.hub, progress.note)
        self._lengths: dict[str, int] = {}
        self._seen: tuple[int, int] | None = None

    def result(self) -> RunResult:
        result = summarize(self._folder, self._spec, self._data, self._journal)
        return with_mlflow_ids(result, self._tracker.ids)

    def update(self, news: QueueStatus) -> None:
        for note in news.notes:
            self._progress.note(note)
        seen, self._seen = self._seen, (len(self._journal), len(self._tracker.ids))
        if seen == self._seen and not news.steps:
            return
        for trial, record in news.steps:
            self._live.setdefault(trial, {})[record["step"]] = record
        result = self._write(self.result())
        rows = [self._row(state) for state in self._journal.trials.values()]
        self._progress.trials(rows, max(len(rows), trial_count(self._spec.sweep)), self._spec.goal.metric)
        self._shown.write(
            {state.id: self._ahead(state) for state in self._journal.trials.values()}, self._lengths
        )
        self._tracker.sync_soon(result, steps := self._steps())
        self._uploader.offer(steps)

    def finish(self, status: str, error: str | None = None) -> Run:
        states = list(self._journal.trials.values())
        unspent = any(state.cut_short for state in states) or len(states) < trial_count(self._spec.sweep)
        out_of_time = unspent and TimeBudget(self._folder, self._spec).is_up
        result = with_gaps(replace(self.result(), status=status, error=error, out_of_time=out_of_time))
        publish_winner(self._folder, self._spec, result)
        self._write(result)
        if status == "finished":
            self._shown.clear()
        self._uploader.wait()
        registered = self._tracker.finish(result, self._steps())
        result = replace(with_mlflow_ids(result, self._tracker.ids), registered_model=registered)
        return Run.of(self._write(result))

    def _write(self, result: RunResult) -> RunResult:
        if result != self._written:
            self._folder.write_json(RESULT, result.to_dict())
            self._written = result
        return result

    def _steps(self) -> dict[str, list[StepRecord]]:
        return {state.id: state.history + self._ahead(state) for state in self._journal.trials.values()}

    def _ahead(self, state: TrialState) -> list[StepRecord]:
        live = {
            step: record for step, record in self._live.get(state.id, {}).items() if step > len(state.history)
        }
        self._live[state.id] = live
        return list(live.values())

    def _row(self, state: TrialState) -> TrialProgress:
        if state.id not in self._lengths:
            train = self._spec.with_params(state.params).train
            self._lengths[state.id] = Schedule(train, self._data.train_examples).steps
        recent = (state.history[-_RECENT_STEPS:] + self._ahead(state))[-_RECENT_STEPS:]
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


def trials_to_reopen(folder: Folder, spec: Spec, journal: Journal, clock: TimeBudget) -> list[str]:
    """Trials that ran out of time go on if there is more. Failed ones are tried again if it may help."""
    if not (result := read_result(folder)):
        return []
    retry = result.status == "failed" or read_spec(folder).compute != spec.compute
    return [
        state.id
        for state in journal.trials.values()
        if (state.status == "failed" and retry and not (clock.is_up and result.best))
        or (state.cut_short and not clock.is_up)
    ]


def finished_result(request: Request, progress: JobProgress) -> Run | None:
    """The result, with MLflow brought up to date, if the spec asks for nothing that the run lacks."""
    folder, spec = request.folder, request.spec
    identity, result = read_identity(folder), read_result(folder)
    if not (identity and result and result.status == "finished"):
        return None
    journal, clock = Journal(folder), TimeBudget(folder, spec)
    states = list(journal.trials.values())
    if trials_to_reopen(folder, spec, journal, clock) or any(state.status == "running" for state in states):
        return None
    if not clock.is_up and propose(spec, states) is not None:
        return None
    progress.note(f"{folder.path} is already finished.")
    before = read_spec(folder).sweep
    if spec.sweep and before and spec.sweep.space != before.space and len(states) >= trial_limit(spec.sweep):
        progress.note(f"To search the changed space, set sweep.trials above {len(states)}.")
    write_spec(folder, identity, spec)
    return Recorder(folder, identity, spec, result.data, journal, progress).finish("finished")
