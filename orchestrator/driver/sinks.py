"""The places that a run's progress and result go to."""

from dataclasses import dataclass, field, replace

from orchestrator.driver.publish import publish_winner, with_mlflow_ids
from orchestrator.filenames import RESULT
from orchestrator.hub.metrics import MetricsUploader
from orchestrator.reporting.progress import JobProgress, TrialProgress
from orchestrator.run_folder.folder import read_result
from orchestrator.run_folder.journal import TrialState
from orchestrator.run_folder.live_metrics import LiveMetrics
from orchestrator.run_folder.result import RunResult
from orchestrator.tracking import Tracker
from workers.contract.protocol import StepRecord
from workers.sections.sweep import trial_count
from workers.spec import Spec
from workers.storage import Folder

_RECENT_STEPS = 10  # that a trial's speed is averaged over


@dataclass(frozen=True)
class Snapshot:
    """A run at one moment. Each dict is by trial."""

    result: RunResult
    trials: dict[str, TrialState]
    live: dict[str, list[StepRecord]] = field(default_factory=dict)  # steps that the journal lacks so far
    lengths: dict[str, int] = field(default_factory=dict)  # planned steps

    @property
    def steps(self) -> dict[str, list[StepRecord]]:
        return {trial: state.history + self.live.get(trial, []) for trial, state in self.trials.items()}


class Sink:
    def update(self, snapshot: Snapshot) -> None:
        """Takes the run's progress, up to four times a second. It must not wait for a network."""

    def finish(self, snapshot: Snapshot) -> None:
        """Takes the run's final state, and returns once that is delivered."""


class FolderSink(Sink):
    """result.json, and at the end the winner's folder."""

    def __init__(self, folder: Folder, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self.written = read_result(folder)

    def update(self, snapshot: Snapshot) -> None:
        self.write(snapshot.result)

    def finish(self, snapshot: Snapshot) -> None:
        publish_winner(self._folder, self._spec, snapshot.result)
        self.write(snapshot.result)

    def write(self, result: RunResult) -> None:
        if result != self.written:
            self._folder.write_json(RESULT, result.to_dict())
            self.written = result


@dataclass
class MlflowSink(Sink):
    """MLflow. The ids and the registered model that its last sync gives are added to result.json."""

    tracker: Tracker
    folder: FolderSink

    def update(self, snapshot: Snapshot) -> None:
        self.tracker.sync_soon(snapshot.result, snapshot.steps)

    def finish(self, snapshot: Snapshot) -> None:
        model = self.tracker.finish(snapshot.result, snapshot.steps)
        self.folder.write(replace(with_mlflow_ids(snapshot.result, self.tracker.ids), registered_model=model))


@dataclass
class HubSink(Sink):
    uploader: MetricsUploader

    def update(self, snapshot: Snapshot) -> None:
        self.uploader.offer(snapshot.steps)

    def finish(self, snapshot: Snapshot) -> None:
        self.uploader.wait()


@dataclass
class LiveMetricsSink(Sink):
    file: LiveMetrics

    def update(self, snapshot: Snapshot) -> None:
        self.file.write(snapshot.live, snapshot.lengths)

    def finish(self, snapshot: Snapshot) -> None:
        if snapshot.result.status == "finished":
            self.file.clear()


@dataclass
class TerminalSink(Sink):
    progress: JobProgress
    spec: Spec

    def update(self, snapshot: Snapshot) -> None:
        rows = [self._row(state, snapshot) for state in snapshot.trials.values()]
        self.progress.trials(rows, max(len(rows), trial_count(self.spec.sweep)), self.spec.goal.metric)

    def _row(self, state: TrialState, snapshot: Snapshot) -> TrialProgress:
        recent = (state.history[-_RECENT_STEPS:] + snapshot.live[state.id])[-_RECENT_STEPS:]
        seconds = sum(record["seconds"] for record in recent)
        return TrialProgress(
            id=state.id,
            params=state.params,
            status=state.status,
            step=recent[-1]["step"] if recent else 0,
            steps=snapshot.lengths[state.id],
            loss=recent[-1]["loss"] if recent else None,
            score=state.scores(self.spec).get(self.spec.goal.metric),
            tokens_per_second=sum(record["tokens"] for record in recent) / seconds if recent else None,
            step_seconds=seconds / len(recent) if recent else None,
        )
