"""Turns a run's journal and its live steps into snapshots, and hands those to the sinks."""

from collections import defaultdict

from orchestrator.dataprep.summary import DataSummary
from orchestrator.driver.publish import conclude, summarize, with_mlflow_ids
from orchestrator.driver.sinks import FolderSink, HubSink, LiveMetricsSink, MlflowSink, Snapshot, TerminalSink
from orchestrator.hub.metrics import MetricsUploader
from orchestrator.reporting.progress import JobProgress
from orchestrator.results import Run
from orchestrator.run_folder.folder import Identity
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.live_metrics import LiveMetrics
from orchestrator.run_folder.result import RunResult
from orchestrator.tracking import Tracker
from workers.contract.protocol import StepRecord
from workers.contract.schedule import Schedule
from workers.contract.work_queue import QueueStatus
from workers.spec import Spec
from workers.storage import Folder


class Recorder:
    """The record of a run while it trains. Nothing is written or sent before `start`."""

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
        self._journal, self._note = journal, progress.note
        self._files = FolderSink(folder, spec)
        self._tracker = Tracker(folder, spec, identity.id, self._files.written, progress.note)
        self._sinks = [
            self._files,  # first, so that the result is stored before anything waits for a network
            TerminalSink(progress, spec),
            LiveMetricsSink(LiveMetrics(folder)),
            HubSink(MetricsUploader(spec.hub, progress.note)),
            MlflowSink(self._tracker, self._files),
        ]
        self._live: dict[str, dict[int, StepRecord]] = defaultdict(dict)  # by trial and step
        self._lengths: dict[str, int] = {}
        self._version: tuple[int, int] | None = None

    def start(self) -> None:
        self._tracker.start()

    def result(self) -> RunResult:
        result = summarize(self._folder, self._spec, self._data, self._journal)
        return with_mlflow_ids(result, self._tracker.ids)

    def update(self, status: QueueStatus) -> None:
        for note in status.notes:
            self._note(note)
        for trial, record in status.steps:
            self._live[trial][record["step"]] = record
        version = len(self._journal), len(self._tracker.ids)
        if status.steps or version != self._version:
            self._version = version
            snapshot = self._snapshot(self.result())
            for sink in self._sinks:
                sink.update(snapshot)

    def finish(self, status: str, error: str | None = None) -> Run:
        snapshot = self._snapshot(conclude(self.result(), self._spec, self._journal, status, error))
        for sink in self._sinks:
            sink.finish(snapshot)
        return Run.of(self._files.written or snapshot.result)

    def _snapshot(self, result: RunResult) -> Snapshot:
        trials = self._journal.trials
        for trial, state in trials.items():
            recorded = len(state.history)
            self._live[trial] = {
                step: record for step, record in self._live[trial].items() if step > recorded
            }
            if trial not in self._lengths:
                train = self._spec.with_params(state.params).train
                self._lengths[trial] = Schedule(train, self._data.train_examples).steps
        return Snapshot(
            result, trials, {trial: list(self._live[trial].values()) for trial in trials}, self._lengths
        )
