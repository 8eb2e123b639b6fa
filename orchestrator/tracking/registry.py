"""Registers a run's winner as a model that answers through `mlflow.pyfunc`, without this package."""

import json
import tempfile
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.filenames import SETTINGS
from orchestrator.run_folder.result import Trial
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MODULE = "lora_pyfunc"  # not an earlier copy's name, since a process imports each name only once
_REQUIREMENTS = ("mlflow", "torch", "transformers", "peft")
_STEPS_TAG = "orchestrator.steps"


def register(client: "MlflowClient", spec: Spec, run_folder: str, best: Trial, run_id: str) -> str:
    """Returns the version's URI. A winner that has a version already gets no second one."""
    from mlflow.exceptions import MlflowException

    name = str(spec.tracking.register)
    # A trial that was given more time is another model under the same run.
    of_run = client.search_model_versions(f"run_id = '{run_id}'")
    versions = [old for old in of_run if old.name == name and old.tags.get(_STEPS_TAG) == str(best.steps)]
    if not versions:
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        artifact = f"model-{best.steps}"
        with tempfile.TemporaryDirectory() as scratch:
            client.log_artifacts(run_id, _save_model(Path(scratch), run_folder, best), artifact)
        source = f"{client.get_run(run_id).info.artifact_uri}/{artifact}"
        versions = [client.create_model_version(name, source, run_id, tags={_STEPS_TAG: str(best.steps)})]
    version, alias = versions[0], spec.tracking.alias
    # Only once, or printing an old run's result would take the alias back from a newer model.
    if alias and (tag := f"orchestrator.alias.{alias}") not in version.tags:
        client.set_registered_model_alias(name, alias, version.version)
        client.set_model_version_tag(name, version.version, tag, "given")
    return f"models:/{name}/{version.version}"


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
