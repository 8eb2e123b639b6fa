"""One group of workers: a single TorchTrainer run."""

import logging
import socket
import tempfile
import traceback
import uuid
from typing import Any
from unittest import mock

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch import config as torch_setup
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from orchestrator.cluster.placement import GroupResources
from workers.errors import lost_a_peer
from workers.runtime.ray_entry import serve
from workers.secrets import redact

logger = logging.getLogger(__name__)

_OPEN_STORES: list[TCPStore] = []  # on rank 0, keeps the store alive as long as the process


class _Backend(torch_setup._TorchBackend):
    """PyTorch's rendezvous store listens on every interface, with no authentication.

    So rank 0 opens it first, on the node's own address alone, and PyTorch then shares that one.
    """

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        with mock.patch.object(torch_setup, "get_address_and_port", _open_store):
            super().on_start(worker_group, backend_config)


def _open_store() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    port = listener.getsockname()[1]
    _OPEN_STORES.append(
        TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
    )
    return address, port


class LoopbackConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without a dashboard to ask, Ray's placement-group cleaner only puts a traceback in the log."""
        callbacks: list[Any] = super()._create_default_callbacks()  # type: ignore[misc]
        if getattr(ray._private.worker.global_worker.node, "webui_url", None):
            return callbacks
        return [callback for callback in callbacks if "PlacementGroupCleaner" not in type(callback).__name__]


def run_group(config: dict[str, Any], shape: GroupResources) -> None:
    """Returns when the group is retired, and raises if a worker dies."""
    each = shape.per_worker
    scaling = ScalingConfig(
        num_workers=shape.workers,
        use_gpu=each.gpus > 0,
        accelerator_type=each.accelerator,
        resources_per_worker={"CPU": each.cpus} | ({"GPU": each.gpus} if each.gpus else {}),
    )
    # Ray Train wants a folder. Workers need not see it, since nothing of ours goes through it.
    with tempfile.TemporaryDirectory(prefix="orchestrator-train-", ignore_cleanup_errors=True) as scratch:
        _Trainer(
            serve,
            train_loop_config=config,
            torch_config=LoopbackConfig(),
            scaling_config=scaling,
            run_config=RunConfig(name=f"group-{uuid.uuid4().hex[:12]}", storage_path=scratch),
        ).fit()


def cause_of(error: Exception) -> str:
    """The worker's own error, out of Ray's wrapping."""
    logger.error("A group failed", exc_info=error)
    causes = list(getattr(error, "worker_failures", {}).values()) or [error]
    # A rank that lost its peer has nothing useful to say.
    cause = min(causes, key=lost_a_peer)
    if getattr(cause, "health_check_failure", None):
        return "its process died, perhaps with its node or for lack of memory."
    return redact(traceback.format_exception_only(cause)[0]).strip().rstrip(".") + "."
