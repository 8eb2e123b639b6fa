"""A run as MLflow has it: a parent run, and a child for each trial.

Each sync sends what MLflow lacks, so a restart duplicates nothing, and an outage loses nothing.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator.filenames import SPEC
from orchestrator.run_folder.folder import spec_text
from orchestrator.run_folder.result import RunResult, Trial, scores_of
from orchestrator.tracking import registry
from orchestrator.tracking.store import connect
from workers.contract.protocol import StepRecord
from workers.sections import HUB, Params
from workers.spec import Spec, flatten
from workers.storage import Folder, is_folder, is_remote

Steps = dict[str, list[StepRecord]]  # by trial

PARENT = ""
_RUN_TAG, _TRIAL_TAG = "orchestrator.run", "orchestrator.trial"
_SENT_TAG = "orchestrator.sent"
_LONGEST_VALUE = 6000
_STATUSES = {"finished": "FINISHED", "stopped": "FINISHED", "running": "RUNNING", "interrupted": "KILLED"}


@dataclass
class _Known:
    """What MLflow has of one of its runs."""

    id: str
    status: str
    tags: dict[str, str]
    has_params: bool
    metrics: set[tuple[str, int]] | None  # None until it is read


class Mirror:
    def __init__(self, spec: Spec, run_id: str) -> None:
        self._spec, self._run_id = spec, run_id
        self._client, self._experiment = connect(spec)
        self._known: dict[str, _Known] = {}
        self._spec_is_sent = False
        query, page = f"tags.`{_RUN_TAG}` = '{run_id}'", None
        while page is None or page.token:
            page = self._client.search_runs([self._experiment], query, page_token=page and page.token)
            for found in page:
                info, data = found.info, found.data
                known = _Known(info.run_id, info.status, data.tags, bool(data.params), None)
                self._known[data.tags.get(_TRIAL_TAG, PARENT)] = known

    @property
    def ids(self) -> dict[str, str]:
        return {key: known.id for key, known in self._known.items()}

    def sync(self, run: RunResult, steps: Steps) -> None:
        parent = self._open(run, PARENT, run.name, {})
        if not self._spec_is_sent:
            self._client.log_text(parent.id, spec_text(self._spec), SPEC)
            self._spec_is_sent = True
        for trial in run.trials:
            self._sync_trial(run, trial, parent, steps.get(trial.id, []))
        self._log(parent, [(f"base_{name}", 0, score) for name, score in scores_of(run.base).items()])
        if run.status != "running" and run.best:
            done = sum(trial.steps for trial in run.trials)
            self._log(parent, [(f"best_{name}", done, score) for name, score in scores_of(run.best).items()])
            self._tag(parent, {"best_trial": run.best.id, "best_run_id": self._known[run.best.id].id})
        self._set_status(parent, run.status)

    def register(self, run: RunResult) -> str | None:
        if not (self._spec.tracking.register and run.status == "finished" and run.best):
            return None
        return registry.register(self._client, self._spec, run.path, run.best, self._known[run.best.id].id)

    def _sync_trial(self, run: RunResult, trial: Trial, parent: _Known, records: list[StepRecord]) -> None:
        tags = {_TRIAL_TAG: trial.id, "mlflow.parentRunId": parent.id}
        child = self._open(run, trial.id, f"{run.name}/{trial.id}", tags, trial.params)
        state = f"{trial.status} at step {trial.steps}"
        if trial.status != "running" and child.tags.get(_SENT_TAG) == state:
            return
        self._log(
            child, [(key, r["step"], value) for r in records for key, value in r.items() if key != "step"]
        )
        if trial.path:
            self._log(
                child, [(f"kept_{name}", trial.steps, score) for name, score in scores_of(trial).items()]
            )
            if is_folder(trial.path):  # a loser may have been deleted to make room
                with Folder(trial.path).fetched() as weights:
                    self._client.log_artifacts(child.id, str(weights), Path(trial.path).name)
        self._tag(child, {"error": trial.error or ""})
        self._set_status(child, run.status if trial.status == "running" else trial.status)
        self._tag(child, {_SENT_TAG: "" if trial.status == "running" else state})

    def _open(
        self, run: RunResult, key: str, name: str, tags: dict[str, str], params: Params | None = None
    ) -> _Known:
        if key not in self._known:
            tags = tags | {_RUN_TAG: self._run_id, "data_fingerprint": run.data.fingerprint}
            created = self._client.create_run(self._experiment, tags=tags, run_name=name)
            self._known[key] = _Known(created.info.run_id, "RUNNING", tags, False, set())
        known = self._known[key]
        if not known.has_params:
            self._describe(known, run, params)
            known.has_params = True
        self._tag(known, {tag: str(value) for tag, value in self._spec.tracking.tags.items()})
        return known

    def _describe(self, known: _Known, run: RunResult, params: Params | None) -> None:
        """The data set and the settings. The parent, with no `params`, leaves out the searched ones."""
        from mlflow.entities import Dataset, DatasetInput, Param

        file = self._spec.data.paths[0]
        source, profile = json.dumps({"uri": file}), json.dumps(run.data.to_dict())
        kind = "s3" if is_remote(file) else "http" if file.startswith(HUB) else "local"
        dataset = Dataset(Path(file).name, run.data.fingerprint, kind, source, profile=profile)
        self._client.log_inputs(known.id, [DatasetInput(dataset)])

        trained = self._spec.with_params(params or {})
        settings = flatten(trained.model_dump(exclude={"tracking", "sweep", "hooks"}))
        searched = self._spec.sweep.space if self._spec.sweep and params is None else {}
        values = {key: value for key, value in settings.items() if key not in searched and value is not None}
        self._client.log_batch(
            known.id, params=[Param(k, str(v)[:_LONGEST_VALUE]) for k, v in values.items()]
        )

    def _log(self, known: _Known, points: list[tuple[str, int, float | None]]) -> None:
        from mlflow.entities import Metric

        if known.metrics is None:
            names = self._client.get_run(known.id).data.metrics
            known.metrics = {
                (n, point.step) for n in names for point in self._client.get_metric_history(known.id, n)
            }
        now = int(time.time() * 1000)
        new = {
            (key, step): v for key, step, v in points if v is not None and (key, step) not in known.metrics
        }
        if new:
            self._client.log_batch(known.id, [Metric(key, v, now, step) for (key, step), v in new.items()])
            known.metrics |= new.keys()

    def _tag(self, known: _Known, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            if known.tags.get(key, "") != (value := value[:_LONGEST_VALUE]):
                self._client.set_tag(known.id, key, value)
                known.tags[key] = value

    def _set_status(self, known: _Known, status: str) -> None:
        wanted = _STATUSES.get(status, "FAILED")
        if known.status != wanted:
            if wanted == "RUNNING":
                self._client.update_run(known.id, status=wanted)
            else:
                self._client.set_terminated(known.id, wanted)
            known.status = wanted
        self._tag(known, {"status": status})
