"""Mirrors a run in MLflow: a parent run, and a child for each trial.

The run folder is the record. Each sync sends what MLflow lacks, so a restart duplicates nothing, and an
outage loses nothing. It all happens on one background thread, and no failure reaches training.
"""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.results import Run, Trial
from orchestrator.runs import SPEC
from workers.errors import first_line
from workers.protocol import StepRecord
from workers.spec import Params, Spec, flatten

logger = logging.getLogger(__name__)

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
_RUN_TAG, _TRIAL_TAG = "orchestrator.run", "orchestrator.trial"
_PARENT = ""
_LONGEST_VALUE = 6000
_STATUSES = {"finished": "FINISHED", "stopped": "FINISHED", "running": "RUNNING", "interrupted": "KILLED"}


def tracking_uri(configured: str | None, output: str) -> str:
    return configured or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{output}/mlflow.db"


@dataclass
class _Mirror:
    """What MLflow has of one of its runs."""

    id: str
    status: str
    tags: dict[str, str]
    metrics: set[tuple[str, int]]
    has_params: bool


class Tracker:
    def __init__(self, spec: Spec, run_id: str, name: str, warn: Callable[[str], None]) -> None:
        self._spec, self._run_id, self._name, self._warn = spec, run_id, name, warn
        self._mirrors: dict[str, _Mirror] = {}
        self._client: Any = None
        self._experiment = ""
        self._warned = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tracking")
        self._pending: Future[None] | None = None
        self.ids: dict[str, str] = {}  # by trial; the parent's is under an empty key

    def sync_soon(self, run: Run, steps: dict[str, list[StepRecord]]) -> None:
        """Returns at once. It skips a turn if MLflow is behind, or has failed."""
        if not self._warned and (self._pending is None or self._pending.done()):
            self._pending = self._thread.submit(self._try_sync, run, steps)

    def finish(self, run: Run, steps: dict[str, list[StepRecord]]) -> None:
        self._thread.submit(self._try_sync, run, steps).result()
        self._thread.shutdown()

    def _try_sync(self, run: Run, steps: dict[str, list[StepRecord]]) -> None:
        try:
            self._sync(run, steps)
        except Exception as error:
            logger.error("MLflow failed", exc_info=error)
            self._client = None  # what it has must be read anew
            if not self._warned:
                self._warned = True
                self._warn(
                    f"MLflow is not being updated ({first_line(error)[:200]}). "
                    "The run folder has everything, and the same command catches MLflow up."
                )

    def _connect(self) -> None:
        for name, value in (OFFLINE | _IMPATIENT).items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        uri = tracking_uri(self._spec.tracking.uri, self._spec.output)
        client = MlflowClient(uri)
        name = self._spec.tracking.experiment or self._spec.name
        if experiment := client.get_experiment_by_name(name):
            self._experiment = experiment.experiment_id
        else:
            # Left to itself, a database store puts artifacts under whichever folder is the current one.
            artifacts = Path(self._spec.output, "mlartifacts").as_uri() if uri.startswith("sqlite:") else None
            self._experiment = client.create_experiment(name, artifacts)
        self._mirrors = {}
        query = f"tags.`{_RUN_TAG}` = '{self._run_id}'"
        for found in client.search_runs([self._experiment], query, max_results=50_000):
            id_, data = found.info.run_id, found.data
            logged = {
                (key, point.step) for key in data.metrics for point in client.get_metric_history(id_, key)
            }
            mirror = _Mirror(id_, found.info.status, data.tags, logged, bool(data.params))
            self._mirrors[data.tags.get(_TRIAL_TAG, _PARENT)] = mirror
        self._client = client

    def _sync(self, run: Run, steps: dict[str, list[StepRecord]]) -> None:
        if self._client is None:
            self._connect()
        shared = flatten(self._spec.model_dump(exclude={"tracking", "sweep"}))
        searched = self._spec.sweep.space if self._spec.sweep else {}
        parent = self._mirror(_PARENT, self._name, {k: v for k, v in shared.items() if k not in searched}, {})
        for trial in run.trials:
            self._sync_trial(run, trial, parent, steps.get(trial.id, []))
        self._log(parent, [("base_eval_loss", 0, run.base.eval_loss)])
        if run.status != "running":
            self._client.log_artifact(parent.id, str(Path(run.path, SPEC)))
            if run.best:
                self._log(parent, [("best_eval_loss", len(run.trials), run.best.eval_loss)])
                self._tag(parent, {"best_trial": run.best.id, "best_run_id": self.ids[run.best.id]})
        self._set_status(parent, run.status)

    def _sync_trial(self, run: Run, trial: Trial, parent: _Mirror, records: list[StepRecord]) -> None:
        params = flatten(self._spec.with_params(trial.params).model_dump(exclude={"tracking", "sweep"}))
        tags = {_TRIAL_TAG: trial.id, "mlflow.parentRunId": parent.id}
        child = self._mirror(trial.id, f"{self._name}/{trial.id}", params, tags)
        status = run.status if trial.status == "running" else trial.status
        if trial.status != "running" and child.tags.get("status") == status:
            return
        self._log(
            child, [(key, r["step"], value) for r in records for key, value in r.items() if key != "step"]
        )
        if trial.path:
            self._log(child, [("kept_eval_loss", trial.steps, trial.eval_loss)])
            self._client.log_artifacts(child.id, trial.path, Path(trial.path).name)
        self._set_status(child, status)

    def _mirror(self, key: str, name: str, params: Params, tags: dict[str, str]) -> _Mirror:
        from mlflow.entities import Param

        if key not in self._mirrors:
            created = self._client.create_run(
                self._experiment, tags={_RUN_TAG: self._run_id} | tags, run_name=name
            )
            self._mirrors[key] = _Mirror(created.info.run_id, "RUNNING", {}, set(), False)
        mirror = self._mirrors[key]
        self.ids = self.ids | {key: mirror.id}
        if not mirror.has_params:
            values = [
                Param(k, str(value)[:_LONGEST_VALUE]) for k, value in params.items() if value is not None
            ]
            self._client.log_batch(mirror.id, params=values)
            mirror.has_params = True
        self._tag(mirror, {tag: str(value) for tag, value in self._spec.tracking.tags.items()})
        return mirror

    def _log(self, mirror: _Mirror, points: list[tuple[str, int, float | None]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        new = {
            (key, step): v for key, step, v in points if v is not None and (key, step) not in mirror.metrics
        }
        if new:
            self._client.log_batch(mirror.id, [Metric(key, v, now, step) for (key, step), v in new.items()])
            mirror.metrics |= new.keys()

    def _tag(self, mirror: _Mirror, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            if mirror.tags.get(key) != value:
                self._client.set_tag(mirror.id, key, value)
                mirror.tags[key] = value

    def _set_status(self, mirror: _Mirror, status: str) -> None:
        wanted = _STATUSES.get(status, "FAILED")
        if mirror.status != wanted:
            if wanted == "RUNNING":
                self._client.update_run(mirror.id, status=wanted)
            else:
                self._client.set_terminated(mirror.id, wanted)
            mirror.status = wanted
        self._tag(mirror, {"status": status})  # last, because it marks a trial as wholly sent
