import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

import orchestrator as orc


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A database with MLflow's tables, which take seconds to create."""
    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def output(tmp_path, empty_store):
    (folder := tmp_path / "my runs").mkdir()
    shutil.copy(empty_store, folder)
    return folder


@pytest.fixture
def client(output):
    return MlflowClient(f"sqlite:///{output}/mlflow.db")


@pytest.fixture
def finished(trained, output):
    """finished(name, settings) is the spec of a run that has just finished, and that MLflow has not seen."""

    def finished(name, settings=None):
        folder = shutil.copytree(trained.path, output / name, copy_function=shutil.copy)
        stored = json.loads((folder / "run.json").read_text())
        stored["id"], stored["spec"]["name"] = name, name
        (folder / "run.json").write_text(json.dumps(stored))
        own = {"name": name, "output": str(output)}
        return orc.load_spec(Path(trained.path, "spec.yaml"), own | (settings or {}))

    return finished
