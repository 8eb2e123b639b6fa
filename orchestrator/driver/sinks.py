"""Shows the steps of a run while it trains: on the terminal, in the live metrics file and on the Hub."""

from collections import defaultdict

from orchestrator.hub.metrics import MetricsUploader
from orchestrator.reporting.progress import JobProgress, TrialProgress
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.live_metrics import LiveMetrics
from orchestrator.tracking.sync import Steps
from workers.contract.protocol import StepRecord
from workers.contract.schedule import Schedule
from workers.sections.sweep import trial_count
from workers.spec import Spec
from workers.storage import Folder

_RECENT_STEPS = 10  # that a trial's speed is averaged over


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
