"""Which MLflow store a run uses, and how it is reached."""

import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from filelock import FileLock

from orchestrator.process import temporary_env
from workers.errors import InputError, first_line
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from mlflow import MlflowClient

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow's own retries take minutes, and may create a run twice. The tracker retries whole syncs instead.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
_DISCREET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}  # it would print the URI's password too


def tracking_uri(configured: str | None, output: str) -> str:
    local = f"sqlite:///{Folder(output).on_disk}/mlflow.db"
    return configured or os.environ.get("MLFLOW_TRACKING_URI") or local


def impatient_client() -> AbstractContextManager[None]:
    """Makes MLflow's requests fail fast, unless the user has set its retries or its timeout."""
    unset = {name: value for name, value in _IMPATIENT.items() if name not in os.environ}
    return temporary_env(unset | _DISCREET)


def try_store(uri: str) -> str | None:
    """Tries to read a store, and returns the reason if that fails."""
    with temporary_env(OFFLINE), impatient_client():
        from mlflow import MlflowClient

        try:
            MlflowClient(uri).search_experiments(max_results=1)
        except Exception as error:  # each kind of store raises its own types
            return first_line(error)[:200]
    return None


def connect(spec: Spec) -> tuple["MlflowClient", str]:
    """Returns a client and the id of the run's experiment, which it creates if need be."""
    for name, value in OFFLINE.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    uri, name = tracking_uri(spec.tracking.uri, spec.output), spec.tracking.experiment or spec.name
    (home := Folder(spec.output).on_disk).mkdir(parents=True, exist_ok=True)
    # Two jobs that create one store, or one experiment, at the same time would both fail.
    with FileLock(home / ".mlflow.lock"):
        client = MlflowClient(uri, registry_uri=uri)
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise InputError(f"its experiment {name} was deleted: restore it, or set tracking.experiment")
            return client, experiment.experiment_id
        # Left to itself, a database store puts artifacts under whichever folder is the current one.
        artifacts = (home / "mlartifacts").as_uri() if uri.startswith("sqlite:") else None
        return client, client.create_experiment(name, artifacts)
