"""What a pause would erase: runs that are on this machine's own disk, and have not been pushed."""

import os
import re
from pathlib import Path

import psutil

from orchestrator.driver.request import Request
from orchestrator.filenames import IDENTITY
from orchestrator.hub.pushing import is_pushed
from orchestrator.tracking import tracking_uri
from orchestrator.tracking.relocation import database_file
from workers.errors import InputError
from workers.spec import Spec
from workers.storage import Folder, is_remote

_SPACE_STORAGE = "/data"  # where a Space mounts its persistent storage
_NETWORK_FILE_SYSTEMS = r"nfs\d?|cifs|smb\d|ceph|lustre|gpfs|beegfs|fuse(\..+)?"


def outlasts_machine(output: str) -> bool:
    """Whether a folder is in S3 or on an attached volume. Other mounts may be a container's scratch space."""
    if is_remote(output):
        return True
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(output).resolve()
    mount = next((str(folder) for folder in (path, *path.parents) if str(folder) in types), "/")
    return mount == _SPACE_STORAGE or bool(mount != "/" and re.fullmatch(_NETWORK_FILE_SYSTEMS, types[mount]))


def _registry_outlasts_machine(spec: Spec) -> bool:
    """A SQLite store needs its own file, and the artifacts that it has in the output's local folder."""
    files = [database_file(tracking_uri(spec.tracking.uri, spec.output))]
    if files[0]:
        files.append(Folder(spec.output).on_disk)
    files.append(database_file(os.environ.get("MLFLOW_REGISTRY_URI", "")))
    return all(outlasts_machine(str(file)) for file in files if file)


def only_copies(outputs: set[str]) -> list[str]:
    """Lists the run folders in these outputs whose trained weights would go with the machine."""
    erased = [Path(output) for output in outputs if not outlasts_machine(output)]
    runs = sorted(file.parent for output in erased for file in output.glob(f"*/{IDENTITY}"))
    return [str(run) for run in runs if any(run.rglob("*.safetensors")) and not is_pushed(Folder(str(run)))]


def check_nothing_is_erased(requests: list[Request]) -> None:
    """Refuses jobs that end in a pause, unless every result will be elsewhere by then."""
    for spec in (request.spec for request in requests):
        if not (spec.hub.repo or outlasts_machine(spec.output)):
            raise InputError(
                f"hooks: a pause erases this machine's disk, and {spec.name} would be only there, in "
                f"{spec.output}. Set hub.repo, or set output to s3://bucket/prefix or an attached volume."
            )
        if spec.tracking.register and not _registry_outlasts_machine(spec):
            raise InputError(
                f"hooks: a pause erases this machine's disk, where {spec.name} would be registered. "
                "Set tracking.uri to an MLflow server, or remove tracking.register."
            )
    pending = {request.folder.path for request in requests}
    for run in only_copies({request.spec.output for request in requests}):
        if run not in pending:
            raise InputError(
                f"hooks: a pause erases this machine's disk, which has the only copy of {run}. "
                "Run it again with hub.repo, or move or delete it."
            )
