"""Registers a run's winner as a model that answers through `mlflow.pyfunc`, without this package."""

import re
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.run_folder.trained_rows import TRAINED_ROWS
from orchestrator.tracking.alias import Candidate
from orchestrator.tracking.model_code import copy_code
from orchestrator.tracking.sync import Mirror
from workers.generation.prompt_defaults import reading_defaults
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from mlflow import MlflowClient

_REQUIREMENTS = ("mlflow", "torch", "transformers", "peft", "pillow", "pyarrow", "pydantic")


@dataclass(frozen=True)
class Registration:
    """How registering went. It has neither a URI nor an error if none was due."""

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
    candidate, alias = Candidate(mirror, spec, run, best), spec.tracking.alias
    if not (version := _find_version(mirror.client, name, run_id, best)):
        before = earlier.best if earlier and registered_before(earlier, name, best) else None
        is_late = is_late or before is not None
        if alias and (candidate.decision or (before and before.mlflow_run_id == run_id)):
            candidate.give_up_for_deleted_version()
        version = _create_version(mirror.client, name, run_id, candidate)
    note = None
    if alias and (reason := candidate.offer_alias(version, is_late)):
        note = f"Version {version} of {name} did not get the alias {alias}: {reason}."
    return Registration(f"models:/{name}/{version}", note)


def registered_before(earlier: RunResult | None, name: str | None, best: Trial | None) -> str | None:
    """Returns the URI of the version of that name that an earlier result gives for this winner, if any."""
    if not (
        earlier and earlier.best and best and (earlier.best.id, earlier.best.steps) == (best.id, best.steps)
    ):
        return None
    return earlier.registered_model if str(earlier.registered_model).startswith(f"models:/{name}/") else None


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


def _create_version(client: "MlflowClient", name: str, run_id: str, candidate: Candidate) -> str:
    from mlflow.exceptions import MlflowException

    best, run_folder = candidate.winner, candidate.run.path
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    with tempfile.TemporaryDirectory() as scratch:
        client.log_artifacts(run_id, _save_model(Path(scratch), run_folder, best), _artifact_path(best))
    source = f"{client.get_run(run_id).info.artifact_uri}/{_artifact_path(best)}"
    return str(client.create_model_version(name, source, run_id, candidate.version_tags).version)


def _save_model(scratch: Path, run_folder: str, best: Trial) -> str:
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    Folder(str(best.path)).copy_to(weights := scratch / "weights")
    (weights / TRAINED_ROWS).unlink(missing_ok=True)  # hashes of the training prompts
    run = Folder(run_folder)
    settings = run.read_json(SETTINGS, SETTINGS_FORMAT) | reading_defaults(read_spec(run).data)
    Folder(str(weights)).write_json(SETTINGS, settings)
    code, module = copy_code(scratch)
    is_quantized = settings.get("quantization") or settings.get("stored_quantization") == "bitsandbytes"
    needed = [*_REQUIREMENTS, "bitsandbytes"] if is_quantized else _REQUIREMENTS
    limits = [ParamSpec(name, "long", 0) for name in ("max_new_tokens", "max_tokens")]
    params = ParamSchema([*limits, ParamSpec("temperature", "double", 0.0)])
    pyfunc.save_model(
        str(scratch / "model"),
        loader_module=module,
        data_path=str(weights),
        code_paths=[str(code)],
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in needed],
        input_example=["Hello"],
        # MLflow would force every request into an input schema's columns, and drop the rest unseen.
        signature=ModelSignature(outputs=Schema([ColSpec("string")]), params=params),
    )
    return str(scratch / "model")
