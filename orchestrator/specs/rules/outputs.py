"""Rules for where a run's results go: `output`, `tracking` and `hub`."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from orchestrator.specs.rules.uris import check_uris
from workers.secrets import has_password
from workers.sections import Hub
from workers.spec import Spec
from workers.storage import is_remote
from workers.tasks.base import Faults

_RAY_WORKING_DIR = "/runtime_resources/working_dir_files/"  # Ray's private layout, which a test checks
_IN_A_RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # which Ray Jobs sets for a driver
_VANISHES = "is in Ray's copy of the working folder, which vanishes with the job"


def check_outputs(spec: Spec) -> Faults:
    yield from check_uris({"output": spec.output})  # again, since it may have come from the environment
    if _RAY_WORKING_DIR in spec.output:
        yield "output", f"{_VANISHES}. Name s3://bucket/prefix, or a folder that every node mounts"
    if Path(spec.output).is_file():
        yield "output", "is a file. Name a folder"
    if not spec.hub.repo and spec.hub != Hub():
        yield "hub", "names no repository. Set hub.repo, or remove the rest"

    key, uri = "tracking.uri", spec.tracking.uri or ""
    if has_password(uri):
        yield key, "has a password, which would be saved with the run. Put the URI in MLFLOW_TRACKING_URI"
    if re.match(r"sqlite:///[^/]", uri) and _RAY_WORKING_DIR in str(Path.cwd()):
        yield key, f"{_VANISHES}. Name a server, or an absolute path"
    for tag in spec.tracking.tags:
        if not _is_tag_name(tag):
            fix = "Use letters, digits, spaces and _ - . :"
            yield "tracking.tags", f'has the name "{tag}", which MLflow refuses. {fix}'
    register, alias = spec.tracking.register, spec.tracking.alias
    if register and re.search(r"[/:@]", register):
        yield "tracking.register", "has /, : or @, which MLflow refuses. Remove it"
    if alias and not register:
        yield "tracking.alias", "names a registered version. Set tracking.register"
    if alias and not re.fullmatch(r"(?i)(?!latest$|v\d+$)[\w-]+", alias):
        yield "tracking.alias", "is one that MLflow refuses. Use a word such as champion"
    yield from _check_report_to(spec)
    if _IN_A_RAY_JOB in os.environ:
        yield from check_registry_outlasts_node(spec, os.environ)


def _check_report_to(spec: Spec) -> Faults:
    tracking = spec.tracking
    for name in dict.fromkeys(tracking.report_to):
        # A folder of logs named wandb, in the current one, is found too, but has no origin.
        if not ((package := find_spec(name)) and package.origin):
            yield "tracking.report_to", f"needs {name}. Run: pip install 'lora-orchestrator[{name}]'"
    for key, value in (("wandb_project", tracking.wandb_project), ("wandb_entity", tracking.wandb_entity)):
        if value and "wandb" not in tracking.report_to:
            yield f"tracking.{key}", "is for W&B. Add wandb to tracking.report_to, or remove it"
        elif value and (len(value) > 128 or re.search(r"[/\\#?%:]", value)):
            fix = "Use at most 128 characters, and none of / \\ # ? % :"
            yield f"tracking.{key}", f"is a name that W&B refuses. {fix}"


def check_registry_outlasts_node(spec: Spec, variables: Mapping[str, str]) -> Faults:
    """For a job on a cluster. A registered model needs both the registry and the tracking store's files."""
    default = "" if is_remote(spec.output) else spec.output
    store = spec.tracking.uri or variables.get("MLFLOW_TRACKING_URI") or default
    stores = (store, variables.get("MLFLOW_REGISTRY_URI") or store)
    if spec.tracking.register and not all(_outlasts_node(uri, spec.output) for uri in stores):
        cause = "would register the model on the head node's own disk, where it is lost with the node"
        fix = "Set tracking.uri to an MLflow server, or MLFLOW_TRACKING_URI both here and on the head"
        yield "tracking.register", f"{cause}. {fix}"


def _outlasts_node(uri: str, output: str) -> bool:
    """Whether a store is a server, or lies under the same top folder as an output that every node mounts."""
    if re.match(r"(?!sqlite|file:)[\w+-]+://|databricks", uri):
        return True
    path = re.sub(r"^(sqlite[^:]*:///|file:(//)?)", "", uri)
    return path.startswith("/") and Path(path).parts[:2] == Path(output).parts[:2]


def _is_tag_name(name: str) -> bool:
    """Whether MLflow takes this name. It may have slashes, where they make a plain relative path."""
    is_plain = all(re.fullmatch(r"[\w.\- :]+", part) and part not in (".", "..") for part in name.split("/"))
    return is_plain and len(name) <= 250 and not name.startswith("..")
