"""Which store, registry and experiment a run goes to, and what becomes of a store that is moved."""

import shutil
import tarfile
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

import orchestrator as orc
from orchestrator.cli.mlflow_ui import find_store
from orchestrator.driver.maintenance import caught_up
from orchestrator.tracking import is_behind
from orchestrator.tracking.store import open_client
from workers.storage import Folder

pytestmark = pytest.mark.slow


def client_at(output):
    return MlflowClient(f"sqlite:///{output}/mlflow.db")


def artifacts(client, run_id):
    uri = client.get_run(run_id).info.artifact_uri
    return Path(download_artifacts(uri))


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_an_output_folder_takes_its_artifacts_and_models_along(finished, output, tmp_path, move):
    spec, later = (
        finished("job", {"tracking.register": "m"}),
        finished("later", {"tracking.experiment": "job"}),
    )
    run, there = orc.run(spec), tmp_path / "new 100% plâce"
    move(output, there)
    before = sorted(output.rglob("*"))
    again = orc.run(orc.load_spec(spec, {"output": str(there), "tracking.register": "other"}))
    added, client = orc.run(orc.load_spec(later, {"output": str(there)})), client_at(there)
    assert sorted(output.rglob("*")) == before and output.exists() == (move is shutil.copytree)
    assert again.mlflow_run_id == run.mlflow_run_id
    for trial in (again.best, added.best):
        assert (folder := artifacts(client, trial.mlflow_run_id)).is_relative_to(there)
        assert (folder / "adapter/adapter_model.safetensors").is_file()
    for name in ("m", "other"):
        model = Path(download_artifacts(client.get_model_version_download_uri(name, "1")))
        assert model.is_relative_to(there) and (model / "MLmodel").is_file()


@pytest.mark.parametrize("look", [caught_up, find_store], ids=["status", "dashboard"])
def test_a_released_store_is_whole_wherever_it_is_unpacked(tmp_path, look):
    with tarfile.open(Path(__file__).parents[2] / "stored/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    look(str(tmp_path / "runs/finished"))
    for trial in orc.open_run(tmp_path / "runs/finished").trials:
        sent = artifacts(client_at(tmp_path / "runs"), trial.mlflow_run_id) / "adapter"
        assert {file.name for file in sent.iterdir()} == {file.name for file in Path(trial.path).iterdir()}


def test_a_store_that_two_outputs_share_follows_only_the_one_that_moved(finished, client, output, tmp_path):
    own, spec = orc.run(finished("own")), finished("guest", {"tracking.uri": client.tracking_uri})
    shutil.move(output / "guest", tmp_path / "first/guest")
    guest = orc.run(orc.load_spec(spec, {"output": str(tmp_path / "first")}))
    shutil.copytree(tmp_path / "first", tmp_path / "backup")
    caught_up(own.path), caught_up(str(tmp_path / "backup/guest"))
    assert artifacts(client, guest.mlflow_run_id).is_relative_to(tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "second")
    caught_up(own.path), caught_up(str(tmp_path / "second/guest"))
    assert artifacts(client, guest.mlflow_run_id).is_relative_to(tmp_path / "second")
    assert artifacts(client, own.mlflow_run_id).is_relative_to(output)


def test_a_store_that_has_no_file_yet_does_not_make_its_old_folder_again(finished, output, tmp_path):
    orc.run(spec := finished("job"))
    shutil.rmtree(output / "mlartifacts")  # as when the driver is killed
    shutil.move(output, there := tmp_path / "there")
    run = orc.run(orc.load_spec(spec, {"output": str(there)}))
    assert not output.exists() and artifacts(client_at(there), run.mlflow_run_id).is_relative_to(there)


def test_a_moved_run_is_still_caught_up_and_its_old_place_gets_a_new_store(
    finished, output, tmp_path, monkeypatch
):
    spec, other = finished("job", {"tracking.register": "m"}), finished("other")
    with monkeypatch.context() as outage:
        outage.setenv("MLFLOW_REGISTRY_URI", "nowhere://")
        orc.run(spec)
    shutil.move(output, there := tmp_path / "there")
    assert caught_up(str(there / "job")).registered_model == "models:/m/1"
    shutil.move(there / "other", output / "other")
    run = orc.run(other)  # in a process that still has the moved file open
    assert not is_behind(Folder(run.path)) and client_at(output).get_experiment_by_name("job") is None


def test_mlflows_variables_name_the_registry_and_the_experiment(
    finished, client, empty_store, tmp_path, monkeypatch
):
    shutil.copy(empty_store, tmp_path)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    run = orc.run(spec := finished("job", {"tracking.register": "it's"}))
    own = orc.run(finished("own", {"tracking.experiment": "mine"}))
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    assert orc.run(spec) == run
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("numbered", str(tmp_path / "files")))
    elsewhere = orc.run(finished("elsewhere"))  # the id is of the store that the environment names
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    by_id = orc.run(finished("by-id"))

    ids = [client.get_run(done.mlflow_run_id).info.experiment_id for done in (run, own, elsewhere, by_id)]
    assert [client.get_experiment(found).name for found in ids] == ["team", "mine", "elsewhere", "numbered"]
    assert [version.name for version in MlflowClient(registry, registry).search_model_versions()] == ["it's"]
    assert not client.search_model_versions()


@pytest.mark.parametrize(
    ("uri", "variable", "registry"),
    [
        ("databricks", "", "databricks-uc"),
        ("databricks://work", "", "databricks-uc://work"),
        ("databricks", "databricks", "databricks"),
    ],
)
def test_databricks_registers_in_unity_catalog(finished, monkeypatch, uri, variable, registry):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", variable)
    for part in ("TrackingServiceClient", "TracingClient"):  # which would look for credentials, and connect
        monkeypatch.setattr(f"mlflow.tracking.client.{part}", lambda uri: None)
    assert open_client(finished("job", {"tracking.uri": uri}))._registry_uri == registry
