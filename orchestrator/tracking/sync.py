"""A run as MLflow has it: a parent run, and a child for each trial.

Each sync sends what MLflow lacks, so a restart duplicates nothing, and an outage loses nothing.
It sends no file, so that no metric or status waits for one.
"""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from orchestrator.run_folder.result import RunResult, Trial, scores_of
from orchestrator.tracking.mlflow_view import VIEW_TAG, description, saved_view
from orchestrator.tracking.relocation import RUN_TAG
from orchestrator.tracking.scalars import marked_winner, settings_with, trial_params
from orchestrator.tracking.store import connect
from workers.contract.protocol import StepRecord, Steps
from workers.sections import HUB, Params
from workers.spec import Spec
from workers.storage import digest, is_remote

logger = logging.getLogger(__name__)

_Point = tuple[str, int, float]  # a metric's name, step and value

PARENT = ""
_TRIAL_TAG = "orchestrator.trial"
_LOGGED_TAG = "orchestrator.logged"  # the state in which an ended trial was last synced
_DESCRIBED_TAG = "orchestrator.described"  # a digest of the description, which tells a user's edit from it
_DESCRIPTION_TAG = "mlflow.note.content"
_NAME_TAG = "mlflow.runName"
_LONGEST_VALUE = 6000
_STATUSES = {"finished": "FINISHED", "stopped": "FINISHED", "running": "RUNNING", "interrupted": "KILLED"}


@dataclass
class _StoredRun:
    """A local copy of what MLflow has for one of its runs."""

    id: str
    status: str
    tags: dict[str, str]
    has_params: bool
    metrics: set[tuple[str, int]] | None  # None until it is read


def _points(values: Mapping[str, float | None], prefix: str, step: int) -> list[_Point]:
    return [(prefix + name, step, v) for name, v in values.items() if name != "step" and v is not None]


def trial_state(trial: Trial) -> str:
    return f"{trial.status} at step {trial.steps}"


class Mirror:
    def __init__(self, spec: Spec, run_id: str, parent_id: str | None) -> None:
        self._spec, self._run_id = spec, run_id
        self.client, self._experiment = connect(spec, parent_id)
        self._stored: dict[str, _StoredRun] = {}
        self._view: str | None = None  # as it was last saved
        self._opened_ms = int(time.time() * 1000)
        query = f"tags.`{RUN_TAG}` = '{run_id}'"
        pages = [self.client.search_runs([self._experiment], query)]
        while pages[-1].token:
            pages.append(self.client.search_runs([self._experiment], query, page_token=pages[-1].token))
        for run in chain(*pages):
            stored = _StoredRun(run.info.run_id, run.info.status, run.data.tags, bool(run.data.params), None)
            self._stored[run.data.tags.get(_TRIAL_TAG, PARENT)] = stored

    @property
    def ids(self) -> dict[str, str]:
        return {key: stored.id for key, stored in self._stored.items()}

    def sync(self, run: RunResult, steps: Steps) -> None:
        parent = self._open(run, PARENT, run.name, {})
        for trial in run.trials:
            self._sync_trial(run, trial, parent.id, steps.get(trial.id, []))
        self._log(parent, _points(scores_of(run.base), "base_", 0))
        if run.start:
            self._log(parent, _points(scores_of(run.start), "start_", 0))
        if run.status != "running" and run.best:
            self._log(parent, _points(scores_of(run.best), "best_", sum(trial.steps for trial in run.trials)))
            self._tag(parent, {"best_trial": run.best.id, "best_run_id": self._stored[run.best.id].id})
        self._save_view(run, parent)
        if run.status != "running":
            self._mark_winner(run)
            self._write_description(run, parent)
        self._set_status(parent, run.status)

    def tags(self, key: str) -> dict[str, str]:
        """Returns the tags of a trial's run, or of PARENT."""
        return self._stored[key].tags

    def set_tags(self, key: str, tags: dict[str, str]) -> None:
        self._tag(self._stored[key], tags)

    def _save_view(self, run: RunResult, parent: _StoredRun) -> None:
        from mlflow.exceptions import MlflowException

        if (view := saved_view(run, self._run_id, self._opened_ms)) != self._view:
            try:
                self.client.set_experiment_tag(self._experiment, VIEW_TAG + parent.id, view)
            except MlflowException as error:
                if error.get_http_status_code() >= 500:
                    raise
                logger.warning("MLflow refused the view of the trials (%s)", error.error_code)
            self._view = view

    def _mark_winner(self, run: RunResult) -> None:
        """Tags the winner, and says so in its name unless the user has given it another."""
        for trial in run.trials:
            child, name = self._stored[trial.id], f"{run.name}/{trial.id}"
            is_winner, marked = trial.id == marked_winner(run), f"{name} (winner)"
            if child.tags.get(_NAME_TAG) in (name, marked):
                self._tag(child, {_NAME_TAG: marked if is_winner else name})
            self._tag(child, {"winner": "true" if is_winner else ""})

    def _write_description(self, run: RunResult, parent: _StoredRun) -> None:
        """Leaves one that the user has edited, perhaps while the run trained."""
        parent.tags = self.client.get_run(parent.id).data.tags
        current = parent.tags.get(_DESCRIPTION_TAG)
        if not current or digest(current) == parent.tags.get(_DESCRIBED_TAG):
            text = description(run, self._experiment, parent.id)[:_LONGEST_VALUE]
            self._tag(parent, {_DESCRIPTION_TAG: text, _DESCRIBED_TAG: digest(text)})

    def _sync_trial(self, run: RunResult, trial: Trial, parent_id: str, records: list[StepRecord]) -> None:
        tags = {_TRIAL_TAG: trial.id, "mlflow.parentRunId": parent_id}
        child = self._open(run, trial.id, f"{run.name}/{trial.id}", tags, trial_params(trial))
        state = trial_state(trial)
        self._tag(child, {"steps": str(trial.steps)})
        if trial.status != "running" and child.tags.get(_LOGGED_TAG) == state:
            return
        self._log(child, [point for record in records for point in _points(record, "", record["step"])])
        if trial.path:
            self._log(child, _points(scores_of(trial), "kept_", trial.steps))
        self._tag(child, {"error": trial.error or ""})
        self._set_status(child, run.status if trial.status == "running" else trial.status)
        self._tag(child, {_LOGGED_TAG: "" if trial.status == "running" else state})

    def _open(
        self, run: RunResult, key: str, name: str, tags: dict[str, str], params: Params | None = None
    ) -> _StoredRun:
        if key not in self._stored:
            tags = tags | {RUN_TAG: self._run_id, "data_fingerprint": run.data.fingerprint}
            created = self.client.create_run(self._experiment, tags=tags, run_name=name)
            self._stored[key] = _StoredRun(created.info.run_id, "RUNNING", created.data.tags, False, set())
        stored = self._stored[key]
        if not stored.has_params:
            self._describe(stored, run, params)
            stored.has_params = True
        self._tag(stored, {tag: str(value) for tag, value in self._spec.tracking.tags.items()})
        return stored

    def _describe(self, stored: _StoredRun, run: RunResult, params: Params | None) -> None:
        """Logs the data set and the settings. The parent, with no `params`, leaves out the searched ones."""
        from mlflow.entities import Dataset, DatasetInput, Param

        file = self._spec.data.paths[0]
        source, profile = json.dumps({"uri": file}), json.dumps(run.data.to_dict())
        kind = "http" if file.startswith(HUB) else "local"
        if is_remote(file):
            kind = "s3"
        dataset = Dataset(Path(file).name, run.data.fingerprint, kind, source, profile=profile)
        self.client.log_inputs(stored.id, [DatasetInput(dataset)])

        settings = settings_with(self._spec, params or {})
        searched = self._spec.sweep.space if self._spec.sweep and params is None else {}
        values = {key: value for key, value in settings.items() if key not in searched}
        logged = [Param(key, str(value)[:_LONGEST_VALUE]) for key, value in values.items()]
        self.client.log_batch(stored.id, params=logged)

    def _log(self, stored: _StoredRun, points: list[_Point]) -> None:
        from mlflow.entities import Metric

        if stored.metrics is None:
            names = self.client.get_run(stored.id).data.metrics
            history = chain(*(self.client.get_metric_history(stored.id, name) for name in names))
            stored.metrics = {(point.key, point.step) for point in history}
        now = int(time.time() * 1000)
        if new := {(key, step): v for key, step, v in points if (key, step) not in stored.metrics}:
            self.client.log_batch(stored.id, [Metric(key, v, now, step) for (key, step), v in new.items()])
            stored.metrics |= new.keys()

    def _tag(self, stored: _StoredRun, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            if stored.tags.get(key, "") != (value := value[:_LONGEST_VALUE]):
                self.client.set_tag(stored.id, key, value)
                stored.tags[key] = value

    def _set_status(self, stored: _StoredRun, status: str) -> None:
        if (wanted := _STATUSES.get(status, "FAILED")) != stored.status:
            if wanted == "RUNNING":
                self.client.update_run(stored.id, status=wanted)
            else:
                self.client.set_terminated(stored.id, wanted)
            stored.status = wanted
        self._tag(stored, {"status": status})
