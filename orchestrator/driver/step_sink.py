"""Takes the steps that workers report, which the journal gets only at the end of each segment."""

import time
from collections import defaultdict
from statistics import fmean

from orchestrator.hub.metrics import MetricsUploader
from orchestrator.reporting.progress import JobProgress, SweepProgress, TrialProgress
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.live_metrics import LiveMetrics
from orchestrator.sweep.planner import is_race, max_trials, steps_left
from workers.contract.plan import Plan
from workers.contract.protocol import StepRecord, Steps
from workers.storage import Folder

_RECENT_STEPS = 10  # that a trial's speed is averaged over


class StepSink:
    def __init__(self, run: Folder, job: Plan, journal: Journal, progress: JobProgress) -> None:
        self._job, self._journal, self._progress = job, journal, progress
        self._max_trials = max_trials(job)
        self._file = LiveMetrics(run)
        self._uploader = MetricsUploader(job.spec.hub, progress.note)
        self._reported: dict[str, dict[int, StepRecord]] = defaultdict(dict)  # by trial and step
        self._first_step: tuple[float, int] | None = None  # when it was reported, and the steps done by then
        self.seconds_to_decay = 0.0  # that the furthest unfinished trial would need, if it began to now

    def steps(self) -> Steps:
        return {state.id: state.history + self._live(state) for state in self._journal.trials.values()}

    def update(self, reported: list[tuple[str, StepRecord]], max_seconds: float) -> None:
        for trial, record in reported:
            self._reported[trial][record["step"]] = record
        states = list(self._journal.trials.values())
        rows = [self._row(state) for state in states]
        done = {row.id: row.step for row in rows}
        if reported and not self._first_step:
            self._first_step = time.monotonic(), sum(done.values())
        left = self._seconds_left(states, done)
        planned, metric = max(self._max_trials, len(rows)), self._job.spec.goal.metric
        left = left and min(left, max_seconds)
        self._progress.trials(SweepProgress(rows, planned, metric, left, may_run_fewer=is_race(self._job)))
        has_finished = any(state.status == "finished" for state in states)
        unfinished = ("running",) if has_finished else ("running", "stopped")
        self.seconds_to_decay = max(
            (self._decay_seconds(s) for s in states if s.status in unfinished), default=0
        )
        self._file.write(
            {state.id: self._live(state) for state in states}, {row.id: row.steps for row in rows}
        )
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

    def _recent(self, state: TrialState) -> list[StepRecord]:
        return (state.history[-_RECENT_STEPS:] + self._live(state))[-_RECENT_STEPS:]

    def _seconds_left(self, states: list[TrialState], done: dict[str, int]) -> float | None:
        """Goes by the pace of this start, which takes in evaluations and the number of groups."""
        if not self._first_step or (steps := sum(done.values()) - self._first_step[1]) <= 0:
            return None
        return steps_left(self._job, states, done) * (time.monotonic() - self._first_step[0]) / steps

    def _decay_seconds(self, state: TrialState) -> float:
        schedule, recent = state.schedule_in(self._job), self._recent(state)
        if not (recent and schedule.is_flexible):
            return 0
        steps = schedule.decaying_after(recent[-1]["step"]).steps - recent[-1]["step"]
        return float((steps + self._job.evaluation_cost) * fmean(record["seconds"] for record in recent))

    def _row(self, state: TrialState) -> TrialProgress:
        spec, recent = self._job.spec, self._recent(state)
        scores = state.scores(spec)
        seconds = sum(record["seconds"] for record in recent)
        return TrialProgress(
            id=state.id,
            params=state.params,
            status=state.status,
            step=recent[-1]["step"] if recent else 0,
            steps=state.pause_at or state.schedule_in(self._job).steps,
            loss=recent[-1]["loss"] if recent else None,
            score=scores.get(spec.goal.metric),
            tokens_per_second=sum(record["tokens"] for record in recent) / seconds if recent else None,
            set_losses={name: scores.get(name) for name in spec.set_losses if name != spec.goal.metric},
        )
