"""Keeps a run's views in step with its journal: result.json, MLflow and the terminal."""

import time
from dataclasses import replace

from orchestrator.plan import trial_count
from orchestrator.publish import publish_winner, summarize
from orchestrator.queue import News
from orchestrator.results import DataSummary, Run
from orchestrator.runs import RESULT, Identity
from orchestrator.sweep.journal import Journal, TrialState
from orchestrator.terminal.progress import Progress, TrialProgress
from orchestrator.tracking import Tracker
from workers.protocol import StepRecord
from workers.schedule import Schedule
from workers.spec import Spec
from workers.storage import Folder

_TRACK_SECONDS = 3.0
_RECENT_STEPS = 10


class Recorder:
    def __init__(
        self,
        folder: Folder,
        identity: Identity,
        spec: Spec,
        data: DataSummary,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._folder, self._spec, self._data, self._journal, self._progress = (
            folder,
            spec,
            data,
            journal,
            progress,
        )
        self._tracker = Tracker(spec, identity.id, folder.name, progress.note)
        self._live: dict[str, dict[int, StepRecord]] = {}  # steps that the journal does not have yet
        self._lengths: dict[str, int] = {}
        self._written: Run | None = None
        self._tracked_at = -_TRACK_SECONDS

    def result(self) -> Run:
        return summarize(self._folder, self._spec, self._data, self._journal, self._tracker.ids)

    def update(self, news: News) -> None:
        for note in news.notes:
            self._progress.note(note)
        for trial, record in news.steps:
            self._live.setdefault(trial, {})[record["step"]] = record
        result = self._write(self.result())
        rows = [self._row(state) for state in self._journal.trials.values()]
        self._progress.trials(rows, max(len(rows), trial_count(self._spec.sweep)))
        if time.monotonic() - self._tracked_at >= _TRACK_SECONDS:
            self._tracked_at = time.monotonic()
            self._tracker.sync_soon(result, self._steps())

    def finish(self, status: str, error: str | None = None) -> Run:
        result = replace(self.result(), status=status, error=error)
        publish_winner(self._folder, self._spec, result)
        self._write(result)
        self._tracker.finish(result, self._steps())
        return self._write(replace(self.result(), status=status, error=error))  # now with every MLflow id

    def _write(self, result: Run) -> Run:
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
            self._lengths[state.id] = Schedule(train, self._data.train_rows).steps
        recent = (state.history[-_RECENT_STEPS:] + self._ahead(state))[-_RECENT_STEPS:]
        seconds = sum(record["seconds"] for record in recent)
        return TrialProgress(
            id=state.id,
            params=state.params,
            status=state.status,
            step=recent[-1]["step"] if recent else 0,
            steps=self._lengths[state.id],
            loss=recent[-1]["loss"] if recent else None,
            eval_loss=state.score(self._spec.train.select),
            tokens_per_second=sum(record["tokens"] for record in recent) / seconds if recent else None,
            step_seconds=seconds / len(recent) if recent else None,
        )
