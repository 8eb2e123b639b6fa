"""What workers need in order to reach a job's files, and a check that every node does."""

import os
import uuid

from huggingface_hub import constants, get_token

from orchestrator.cluster import connection as cluster
from workers.compat.huggingface_hub import HubWorkerEnv
from workers.errors import InputError, StoreError, unseen_output
from workers.secrets import WorkerEnv
from workers.spec import PRETRAINED_KEYS, Spec
from workers.storage import PARTIAL, Folder, exists, is_remote, s3


def worker_env_for(spec: Spec) -> WorkerEnv:
    """Collects the variables that this job's workers need. Where the driver has none, a node's stay."""
    variables: dict[str, str | None] = {}
    if spec.vision or any(map(is_remote, [spec.output, spec.model.adapter or "", *spec.data.paths])):
        variables |= {name: os.environ[name] for name in s3.SETTINGS if name in os.environ}
        if os.environ.get(s3.KEYS[0]):  # keys go together
            variables |= {name: os.environ.get(name) for name in s3.KEYS}
    names = (spec.model_files.get(key, "/") for key in PRETRAINED_KEYS)
    uses_hub = not all(name.startswith("/") for name in names)
    if uses_hub and ((token := get_token()) or os.environ.get("HF_ENDPOINT")):
        # Either alone would send one Hub's token to another.
        endpoint = os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        return HubWorkerEnv(variables | {"HF_TOKEN": token, "HF_ENDPOINT": endpoint})
    return WorkerEnv(variables)


def check_nodes(spec: Spec, run: Folder, worker_env: WorkerEnv) -> None:
    """Checks that every node sees the output, models and metrics. The driver's node reads local data."""
    if not cluster.other_nodes():
        return
    marker = PARTIAL + uuid.uuid4().hex  # a new file, which a look-alike folder lacks
    named = [*spec.model_files.items(), *((metric.key, metric.file) for metric in spec.metrics)]
    files = {path: key for key, path in named if path and (path.startswith("/") or is_remote(path))}
    run.write(marker, b"")
    try:
        problems = cluster.on_other_nodes(_first_unreachable, [run.file(marker), *files], worker_env)
    finally:
        run.remove(marker)
    for node, problem in problems.items():
        if isinstance(problem, StoreError):
            raise InputError(f"On the node {node}, {problem}")
        if problem in files:
            fix = "Put it in a folder that every node mounts, or in the job's working folder."
            raise InputError(f"{files[str(problem)]}: the node {node} does not see {problem}. {fix}")
        if problem:
            raise unseen_output(node, spec.output)


def _first_unreachable(paths: list[str], worker_env: WorkerEnv) -> str | StoreError | None:
    worker_env.apply()
    for path in paths:
        try:
            if not exists(path):
                return path
        except OSError:
            return path
        except StoreError as error:
            return error
    return None
