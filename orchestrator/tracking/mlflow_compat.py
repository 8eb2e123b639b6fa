"""Every use of MLflow's internals. tests/orchestrator/tracking fails if a release changes one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

_timeout: ContextVar[int] = ContextVar("mlflow_timeout")


@contextmanager
def request_timeout(seconds: int) -> Iterator[None]:
    """Sets how long this thread's requests wait for an answer, unless the user has set MLflow's variable.

    MLflow has one timeout for the whole process, where one job may log a metric while another uploads.
    """
    _read_timeout_by_thread()
    token = _timeout.set(seconds)
    try:
        yield
    finally:
        _timeout.reset(token)


@cache
def _read_timeout_by_thread() -> None:
    from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT as variable

    read: Callable[[], int] = variable.get
    vars(variable)["get"] = lambda: read() if variable.is_set() else _timeout.get(read())


def forget_artifact_paths() -> None:
    """MLflow remembers where each run's artifacts are, by the run's id, which a moved store keeps."""
    from mlflow.tracking._tracking_service import utils

    utils._artifact_repos_cache.clear()


def forget_database(uri: str) -> None:
    """Closes this process's connections, which lead to the file that was at this path before."""
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as Tracking
    from mlflow.tracking._model_registry.registry import ModelRegistryStoreRegistry
    from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry

    for engines in (Tracking._engine_map, Registry._engine_map):
        if engine := engines.get(uri):
            engine.dispose()
    # Only a store that is opened afresh creates its tables.
    TrackingStoreRegistry._get_store_with_resolved_uri.cache_clear()
    ModelRegistryStoreRegistry._get_store_with_resolved_uri.cache_clear()
