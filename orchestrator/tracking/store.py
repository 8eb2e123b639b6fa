"""Which MLflow store and experiment a run uses, and how they are reached."""

import os
import sqlite3
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from filelock import FileLock

from orchestrator.process import temporary_env
from orchestrator.tracking.mlflow_compat import forget_artifact_paths, forget_database, request_timeout
from orchestrator.tracking.mlflow_view import TRAINING_EXPERIMENT
from orchestrator.tracking.relocation import ARTIFACTS, database_file, follow_move
from workers.errors import InputError, first_line
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
REQUEST_SECONDS = 15
# MLflow's own retries take minutes, and may create a run twice. The tracker retries whole syncs instead.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
_DISCREET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}  # it would print the URI's password too


def named_store(configured: str | None) -> str | None:
    return configured or os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(configured: str | None, output: str) -> str:
    return named_store(configured) or f"sqlite:///{Folder(output).on_disk}/mlflow.db"


def impatient_client() -> AbstractContextManager[None]:
    """Makes MLflow try each request once, unless the user has set its retries."""
    unset = {name: value for name, value in _IMPATIENT.items() if name not in os.environ}
    return temporary_env(unset | _DISCREET)


def try_store(uri: str) -> str | None:
    """Tries to read a store, and returns the reason if that fails."""
    with temporary_env(OFFLINE), impatient_client(), request_timeout(REQUEST_SECONDS):
        from mlflow import MlflowClient

        try:
            MlflowClient(uri).search_experiments(max_results=1)
        except Exception as error:  # each kind of store raises its own types
            return first_line(error)[:200]
    return None


def find_artifacts(uri: str, output: str) -> None:
    """Repairs a local store after a move, without loading MLflow. One that cannot be written is left."""
    with suppress(sqlite3.Error, OSError):
        follow_move(uri, Folder(output).on_disk)


def open_client(spec: Spec) -> "MlflowClient":
    """Leaves the registry to MLflow: MLFLOW_REGISTRY_URI, else Unity Catalog or the tracking store."""
    from mlflow import MlflowClient

    uri = tracking_uri(spec.tracking.uri, spec.output)
    if (file := database_file(uri)) and (not file.exists() or follow_move(uri, Folder(spec.output).on_disk)):
        forget_database(uri)
    forget_artifact_paths()
    return MlflowClient(uri)


def connect(spec: Spec, parent_id: str | None) -> tuple["MlflowClient", str]:
    """Returns a client and the id of the run's experiment, which it creates if need be."""
    (home := Folder(spec.output).on_disk).mkdir(parents=True, exist_ok=True)
    # Two jobs that create one store, or one experiment, at the same time would both fail.
    with FileLock(home / ".mlflow.lock"):
        client = open_client(spec)
        name = spec.tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or spec.name
        experiment = None if spec.tracking.experiment else _experiment_by_id(client, parent_id)
        if experiment := experiment or client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                fix = "restore it, or set tracking.experiment"
                raise InputError(f"its experiment {experiment.name} was deleted: {fix}")
            return client, experiment.experiment_id
        # Left to itself, a database store puts artifacts under whichever folder is the current one.
        artifacts = (home / ARTIFACTS).as_uri() if client.tracking_uri.startswith("sqlite:") else None
        return client, client.create_experiment(name, artifacts, TRAINING_EXPERIMENT)


def _experiment_by_id(client: "MlflowClient", parent_id: str | None) -> "Experiment | None":
    """Finds the experiment that has the run already, since the next shell may name another, or none."""
    from mlflow.exceptions import MlflowException

    if parent_id:
        try:
            return client.get_experiment(client.get_run(parent_id).info.experiment_id)
        except MlflowException as error:
            if error.get_http_status_code() != 404:  # which says that this is another store
                raise
    # An id means nothing in another store than the one that the environment names.
    is_meant = client.tracking_uri == named_store(None) and not os.environ.get("MLFLOW_EXPERIMENT_NAME")
    named = os.environ.get("MLFLOW_EXPERIMENT_ID")
    return client.get_experiment(named) if named and is_meant else None
