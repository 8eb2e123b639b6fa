"""Joins a Ray cluster, or starts a private one that stays on this machine."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray
from ray._private import ray_constants, services

from orchestrator.plan import Resources
from workers.errors import InputError, first_line

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_LEAN = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Uses this process's connection if it has one; else `address`, RAY_ADDRESS or a private cluster."""
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _LEAN))
        if not ray.is_initialized():
            stack.enter_context(private_cluster() if address in (None, "local") else _joined(str(address)))
        yield


@contextmanager
def private_cluster(cpus: int | None = None) -> Iterator[None]:
    """A cluster that listens on loopback and contacts nothing.

    Even without a dashboard, Ray starts the dashboard's process for the sake of usage statistics, and even
    with those off, it queries the clouds' metadata addresses. No option stops that, so it is not started.
    """
    with mock.patch.dict(os.environ, _PRIVATE), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        try:
            with mock.patch.object(services, "start_api_server", return_value=("", None)):
                ray.init("local", num_cpus=cpus, include_dashboard=False)
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(f"address: {address} is a URL. Give the head's host:port, from one of its nodes.")
    try:
        ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"address: no Ray cluster at {address} ({first_line(error)}). Check it.") from None
    try:
        yield
    finally:
        ray.shutdown()


def nodes() -> list[Resources]:
    return [_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def free() -> Resources:
    return _resources(ray.available_resources())


def _resources(amounts: dict[str, float]) -> Resources:
    return Resources(int(amounts.get("CPU", 0)), int(amounts.get("GPU", 0)))
