"""A run as MLflow has it: a parent run, and a child for each trial.

Each sync sends what MLflow lacks, so a restart duplicates nothing, and an outage loses nothing.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from orchestrator.filenames import SPEC
from orchestrator.run_folder.folder import spec_text
from orchestrator.run_folder.result import RunResult, Trial, scores_of
from orchestrator.tracking import registry
from orchestrator.tracking.store import connect
from workers.contract.protocol import StepRecord, Steps
from workers.sections import HUB, Params
from workers.spec import Spec, flatten
from workers.storage import Folder, is_folder, is_remote

_Point = tuple[str, int, float]  # a metric's name, step and value

PARENT = ""
_RUN_TAG, _TRIAL_TAG = "orchestrator.run", "orchestrator.trial"
_SENT_TAG = "orchestrator.sent"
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


class Mirror:
    def __init__(self, spec: Spec, run_id: str) -> None:
        self._spec, self._run_id = spec, run_id
        self._client, self._experiment = connect(spec)
        self._stored: dict[str, _StoredRun] = {}
        self._spec_is_sent = False
        query = f"tags.`{_RUN_TAG}` = '{run_id}'"
        pages = [self._client.search_runs([self._experiment], query)]
        while pages[-1].token:
            pages.append(self._client.search_runs([self._experiment], query, page_token=pages[-1].token))
        for run in chain(*pages):
            stored = _StoredRun(run.info.run_id, run.info.status, run.data.tags, bool(run.data.params), None)
            self._stored[run.data.tags.get(_TRIAL_TAG, PARENT)] = stored

    @property
    def ids(self) -> dict[str, str]:
        return {key: stored.id for key, stored in self._stored.items()}

    def sync(self, run: RunResult, steps: Steps) -> None:
        parent = self._open(run, PARENT, run.name, {})
        if not self._spec_is_sent:
            self._client.log_text(parent.id, spec_text(self._spec), SPEC)
            self._spec_is_sent = True
        for trial in run.trials:
            self._sync_trial(run, trial, parent.id, steps.get(trial.id, []))
        self._log(parent, _points(scores_of(run.base), "base_", 0))
        if run.start:
            self._log(parent, _points(scores_of(run.start), "start_", 0))
        if run.status != "running" and run.best:
            self._log(parent, _points(scores_of(run.best), "best_", sum(trial.steps for trial in run.trials)))
            self._tag(parent, {"best_trial": run.best.id, "best_run_id": self._stored[run.best.id].id})
        self._set_status(parent, run.status)

    def register(self, run: RunResult) -> str | None:
        if not (self._spec.tracking.register and run.status == "finished" and run.best):
            return None
        return registry.register(self._client, self._spec, run.path, run.best, self._stored[run.best.id].id)

    def _sync_trial(self, run: RunResult, trial: Trial, parent_id: str, records: list[StepRecord]) -> None:
        tags = {_TRIAL_TAG: trial.id, "mlflow.parentRunId": parent_id}
        params = ({"train.lr": trial.lr} if trial.lr else {}) | trial.params
        child = self._open(run, trial.id, f"{run.name}/{trial.id}", tags, params)
        state = f"{trial.status} at step {trial.steps}"
        if trial.status != "running" and child.tags.get(_SENT_TAG) == state:
            return
        self._log(child, [point for record in records for point in _points(record, "", record["step"])])
        if trial.path:
            self._log(child, _points(scores_of(trial), "kept_", trial.steps))
            if is_folder(trial.path):  # a loser may have been deleted to make room
                with Folder(trial.path).fetched() as weights:
                    self._client.log_artifacts(child.id, str(weights), Path(trial.path).name)
        self._tag(child, {"error": trial.error or ""})
        self._set_status(child, run.status if trial.status == "running" else trial.status)
        self._tag(child, {_SENT_TAG: "" if trial.status == "running" else state})

    def _open(
        self, run: RunResult, key: str, name: str, tags: dict[str, str], params: Params | None = None
    ) -> _StoredRun:
        if key not in self._stored:
            tags = tags | {_RUN_TAG: self._run_id, "data_fingerprint": run.data.fingerprint}
            created = self._client.create_run(self._experiment, tags=tags, run_name=name)
            self._stored[key] = _StoredRun(created.info.run_id, "RUNNING", tags, False, set())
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
        self._client.log_inputs(stored.id, [DatasetInput(dataset)])

        trained = self._spec.with_params(params or {})
        settings = flatten(trained.model_dump(exclude={"tracking", "sweep", "hooks"}))
        searched = self._spec.sweep.space if self._spec.sweep and params is None else {}
        values = {key: value for key, value in settings.items() if key not in searched and value is not None}
        logged = [Param(key, str(value)[:_LONGEST_VALUE]) for key, value in values.items()]
        self._client.log_batch(stored.id, params=logged)

    def _log(self, stored: _StoredRun, points: list[_Point]) -> None:
        from mlflow.entities import Metric

        if stored.metrics is None:
            names = self._client.get_run(stored.id).data.metrics
            history = chain(*(self._client.get_metric_history(stored.id, name) for name in names))
            stored.metrics = {(point.key, point.step) for point in history}
        now = int(time.time() * 1000)
        if new := {(key, step): v for key, step, v in points if (key, step) not in stored.metrics}:
            self._client.log_batch(stored.id, [Metric(key, v, now, step) for (key, step), v in new.items()])
            stored.metrics |= new.keys()

    def _tag(self, stored: _StoredRun, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            if stored.tags.get(key, "") != (value := value[:_LONGEST_VALUE]):
                self._client.set_tag(stored.id, key, value)
                stored.tags[key] = value

    def _set_status(self, stored: _StoredRun, status: str) -> None:
        if (wanted := _STATUSES.get(status, "FAILED")) != stored.status:
            if wanted == "RUNNING":
                self._client.update_run(stored.id, status=wanted)
            else:
                self._client.set_terminated(stored.id, wanted)
            stored.status = wanted
        self._tag(stored, {"status": status})
