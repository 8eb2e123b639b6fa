"""Refuses a job whose results would stay on the head node's own disk, and so go with its pod."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.specs import SpecLike
from orchestrator.specs.rules.outputs import check_registry_outlasts_node
from orchestrator.specs.yaml_file import read_document
from workers.errors import InputError
from workers.spec import Spec
from workers.storage import is_remote


def check_output(spec: SpecLike, overrides: Mapping[str, Any] | None = None) -> None:
    """Wants `output` as a URI or an absolute path, since any other names a folder of this machine only."""
    output = _written_output(spec, overrides or {}) or os.environ.get("ORCHESTRATOR_OUTPUT", "")
    if not (is_remote(output) or output.startswith("/")):
        place = "" if isinstance(spec, Spec | Mapping) else f"{spec}: "
        cause = f"is {output or 'not set'}, so the results would stay on the head node and be lost with it"
        fix = "Name s3://bucket/prefix, or the absolute path of a folder that every node mounts"
        raise InputError(f"{place}output {cause}. {fix}.")


def check_registry(spec: Spec, variables: Mapping[str, str]) -> None:
    """Takes this process's MLflow variables for the head's, which checks its own when the job starts."""
    for key, fault in check_registry_outlasts_node(spec, {**os.environ, **variables}):
        raise InputError(f"{key} {fault}.")


def _written_output(spec: SpecLike, overrides: Mapping[str, Any], folder: Path = Path()) -> str | None:
    """Finds `output` as it was before `load_spec` made it absolute. The spec must have loaded."""
    tree: Mapping[str, Any]
    if isinstance(spec, Spec):
        output = Path(spec.output)
        tree = {"output": output.name if output.parent == Path.cwd() else spec.output}
    elif isinstance(spec, Mapping):
        tree = spec
    else:
        file = folder / Path(spec).expanduser()
        tree, folder = read_document(file).tree, file.parent
    for written, base in ((overrides, Path()), (tree, folder)):
        if "output" in written:
            return str(written["output"]) if written["output"] else None
        if written.get("extends") and (output_of_base := _written_output(written["extends"], {}, base)):
            return output_of_base
    return None
