"""Registers a run's winner as a model that answers through `mlflow.pyfunc`, without this package."""

import json
import re
import tempfile
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.filenames import SETTINGS
from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.tracking.alias import TRAINED_TAG, Alias, trained_at
from orchestrator.tracking.sync import Mirror
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MODULE = "lora_pyfunc"  # not an earlier copy's name, since a process imports each name only once
_REQUIREMENTS = ("mlflow", "torch", "transformers", "peft")


@dataclass(frozen=True)
class Registration:
    """How registering went. All is None if none was due."""

    uri: str | None = None
    note: str | None = None  # why the version did not get its alias
    error: str | None = None


def register(
    mirror: Mirror, spec: Spec, run: RunResult, earlier: RunResult | None, is_late: bool
) -> Registration:
    """Gives the winner a version, unless it has one, and offers that the alias.

    `earlier` is the result that was stored before. `is_late` says that MLflow had missed the run's end.
    """
    assert run.best and spec.tracking.register
    name, best, run_id = spec.tracking.register, run.best, mirror.ids[run.best.id]
    alias = Alias(mirror, name, spec.tracking.alias, best) if spec.tracking.alias else None
    if not (version := _find_version(mirror.client, name, run_id, best)):
        registered_under = _registered_under(earlier, name, best)
        is_late = is_late or bool(registered_under)
        if alias and (alias.decision or registered_under == run_id):
            alias.give_up_for_deleted_version()
        version = _create_version(mirror.client, name, run_id, run.path, best)
    note = None
    if alias and (reason := alias.offer(version, run, is_late)):
        note = f"Version {version} of {name} did not get the alias {alias.name}: {reason}."
    return Registration(f"models:/{name}/{version}", note)


def _registered_under(earlier: RunResult | None, name: str, best: Trial) -> str | None:
    """Returns the MLflow run under which this winner has had a version of that name, if any."""
    if not (earlier and earlier.best and str(earlier.registered_model).startswith(f"models:/{name}/")):
        return None
    return (
        earlier.best.mlflow_run_id if (earlier.best.id, earlier.best.steps) == (best.id, best.steps) else None
    )


def _artifact_path(best: Trial) -> str:
    """A trial that was given more time is another model under the same run."""
    return f"model-{best.steps}"


def _find_version(client: "MlflowClient", name: str, run_id: str, best: Trial) -> str | None:
    # Unity Catalog searches only by name, and its names are plain. MLflow's filters cannot escape a quote.
    is_plain = re.fullmatch(r"[\w.-]+", name)
    for found in client.search_model_versions(f"name = '{name}'" if is_plain else f"run_id = '{run_id}'"):
        is_named = is_plain or found.name == name
        if is_named and found.run_id == run_id and str(found.source).endswith(f"/{_artifact_path(best)}"):
            return str(found.version)
    return None


def _create_version(client: "MlflowClient", name: str, run_id: str, run_folder: str, best: Trial) -> str:
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    with tempfile.TemporaryDirectory() as scratch:
        client.log_artifacts(run_id, _save_model(Path(scratch), run_folder, best), _artifact_path(best))
    source = f"{client.get_run(run_id).info.artifact_uri}/{_artifact_path(best)}"
    return str(
        client.create_model_version(name, source, run_id, {TRAINED_TAG: str(trained_at(best))}).version
    )


def _save_model(scratch: Path, run_folder: str, best: Trial) -> str:
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    Folder(str(best.path)).copy_to(weights := scratch / "weights")
    (weights / SETTINGS).write_bytes(Folder(run_folder).read(SETTINGS))
    code = scratch / f"{_MODULE}.py"
    code.write_bytes(resources.files("workers.model").joinpath("standalone.py").read_bytes())
    quantized = json.loads((weights / SETTINGS).read_bytes()).get("quantization")
    needed = [*_REQUIREMENTS, "bitsandbytes"] if quantized else _REQUIREMENTS
    params = ParamSchema([ParamSpec("max_new_tokens", "long", 0)])
    pyfunc.save_model(
        str(scratch / "model"),
        loader_module=_MODULE,
        data_path=str(weights),
        code_paths=[str(code)],
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in needed],
        signature=ModelSignature(outputs=Schema([ColSpec("string")]), params=params),
    )
    return str(scratch / "model")
