"""Joins a Ray cluster, or starts a private one that stays on this machine."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services, state, utils
from ray.exceptions import NodeDiedError, RayTaskError, TaskUnschedulableError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.placement import Resources
from orchestrator.process import keeping_handlers, variables
from workers.errors import InputError, first_line
from workers.secrets import redact

T = TypeVar("T")

_SPARE = "orchestrator_spare_cpu"
_ACCELERATOR = "accelerator_type:"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_LEAN = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # which would set our progress reporter aside
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Uses this process's connection if it has one; else `address`, RAY_ADDRESS or a private cluster."""
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        stack.enter_context(variables(_LEAN))
        if not ray.is_initialized():
            private = address in (None, "local")
            stack.enter_context(private_cluster(spare_cpu=True) if private else _joined(str(address)))
        yield


@contextmanager
def private_cluster(cpus: int | None = None, spare_cpu: bool = False) -> Iterator[None]:
    """A cluster that listens on loopback and contacts nothing.

    Even without a dashboard, Ray starts the dashboard's process for the sake of usage statistics, and even
    with those off, it queries the clouds' metadata addresses. No option stops that, so it is not started.

    A spare CPU is one that Ray counts and no group takes, so that data can be prepared beside the workers.
    """
    with variables(_PRIVATE), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        ours = None
        try:
            with keeping_handlers(), mock.patch.object(services, "start_api_server", return_value=("", None)):
                ray.init(
                    "local",
                    num_cpus=(cpus or int(utils.get_num_cpus(override_docker_cpu_warning=True))) + spare_cpu,
                    resources={_SPARE: 1} if spare_cpu else None,
                    include_dashboard=False,
                )
            ours = connection_id()
            yield
        finally:
            _disconnect(ours)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(f"address: {address} is a URL. Give the head's host:port, from one of its nodes.")
    try:
        with keeping_handlers():
            ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"address: no Ray cluster at {address} ({first_line(error)}). Check it.") from None
    ours = connection_id()
    try:
        yield
    finally:
        _disconnect(ours)


def _disconnect(ours: str | None) -> None:
    """Unless the user has made a connection of their own since."""
    if ours in (None, connection_id()):
        ray.shutdown()


def connection_id() -> str | None:
    """Tells this process's present connection from any earlier one."""
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


def this_node() -> dict[str, str]:
    """A label selector, for what must not be lost with a worker's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def other_nodes() -> dict[str, str]:
    """The addresses, by id, of the nodes besides the driver's that can be given work."""
    own = ray.get_runtime_context().get_node_id()
    working = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return {node["NodeID"]: node["NodeManagerAddress"] for node in working if node["NodeID"] != own}


def on_other_nodes(function: Callable[..., T], *arguments: Any) -> dict[str, T]:
    """What the function returns on each, by the node's name. A node that is lost meanwhile is left out."""
    task: Any = ray.remote(num_cpus=0)(function)
    calls = {
        f"{address} ({node[:8]})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        ).remote(*arguments)
        for node, address in other_nodes().items()
    }
    answers = {}
    for name, call in calls.items():
        try:
            with suppress(NodeDiedError, TaskUnschedulableError, WorkerCrashedError):
                answers[name] = ray.get(call)
        except RayTaskError as error:
            raise InputError(
                f"The node {name} cannot run this package ({redact(str(error).strip().splitlines()[-1])}). "
                "Install lora-orchestrator there."
            ) from None
    return answers


def nodes() -> list[Resources]:
    return [_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def free() -> list[Resources]:
    """On each node."""
    return [_resources(amounts) for amounts in state.available_resources_per_node().values()]


def autoscales() -> bool:
    """Ray does not say. On its head node, the way that the autoscaler was started does."""
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):  # it has a container of its own
        return True
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return any(
        ours in words and any(w.startswith("--autoscaling-config") for w in words) for words in commands
    )


def has_a_free_cpu(beyond: int = 0) -> bool:
    available = ray.available_resources()
    return bool(available.get("CPU", 0) >= beyond + 1 or _SPARE in available)


def _resources(amounts: dict[str, float]) -> Resources:
    own = (name for name in amounts if "_group_" not in name)  # and not a placement group's
    kinds = (name.removeprefix(_ACCELERATOR) for name in own if name.startswith(_ACCELERATOR))
    cpus = max(0, int(amounts.get("CPU", 0) - amounts.get(_SPARE, 0)))
    return Resources(cpus, amounts.get("GPU", 0), next(kinds, None))
