"""The runtime environment of a submitted job. Ray stores and lists it, so it may hold no secret."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.jobs.server import refusing_bad_values
from orchestrator.specs.yaml_file import read_document
from workers.errors import InputError
from workers.secrets import has_password, is_secret
from workers.spec import Spec

RuntimeEnv = Mapping[str, Any] | str | os.PathLike[str] | None

_TIME_TO_CHECKPOINT = {"RAY_JOB_STOP_WAIT_TIME_S": "600"}  # Ray would kill the driver after 3 s


def load_runtime_env(given: RuntimeEnv, specs: list[Spec]) -> dict[str, Any]:
    is_file = isinstance(given, str | os.PathLike)
    environment = dict(read_document(Path(given)).tree if is_file else given or {})  # type: ignore[arg-type]
    if "working_dir" in environment:
        raise InputError("The runtime environment has working_dir, which is the job's own. Use py_modules.")
    own = environment.get("env_vars") or {}
    if not isinstance(own, Mapping):
        raise InputError("The runtime environment's env_vars is no mapping. Write it as NAME: value.")
    webhooks = {hook.url_env for spec in specs for hook in spec.hooks}
    for name, value in _settings(environment):
        if is_secret(name, value) or has_password(value) or name in webhooks:
            raise InputError(
                f"The runtime environment has a secret in {name}, which Ray would store with the job and "
                "write to its logs. Set it in the nodes' own environment."
            )
    return environment | {"env_vars": _TIME_TO_CHECKPOINT | dict(own)}


def _settings(environment: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each value with its name: as written, then as Ray reads it from a requirements or conda file."""
    yield from _leaves("", environment)
    if packages := {key: environment[key] for key in ("pip", "uv", "conda") if key in environment}:
        from ray import runtime_env

        with refusing_bad_values():
            expanded = runtime_env.RuntimeEnv(**packages).to_dict()
        for key in packages:
            yield from _leaves(key, expanded.get(key))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(name if key == "packages" else str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(name, item)
    else:
        yield name, str(value)
        # Variables among a command's words. Capitals tell them from a requirement such as tiktoken=0.9.
        yield from re.findall(r"\b([A-Z][A-Z0-9_]*)=(?!=)(\S+)", str(value))
