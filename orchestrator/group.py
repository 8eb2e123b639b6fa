"""One group of workers: a single TorchTrainer run."""

import logging
import shutil
import socket
import traceback
import uuid
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch import config as torch_setup
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from orchestrator.plan import Shape
from workers.entry import serve
from workers.errors import first_line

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


def run_group(config: dict[str, Any], shape: Shape, output: str) -> None:
    """Returns when the group is retired, and raises if a worker dies."""
    each = shape.per_worker
    scaling = ScalingConfig(
        num_workers=shape.workers,
        use_gpu=each.gpus > 0,
        resources_per_worker={"CPU": each.cpus} | ({"GPU": each.gpus} if each.gpus else {}),
    )
    # Ray Train wants a folder that every worker can see, though nothing of ours goes through it.
    scratch = Path(output, ".ray-train")
    run_config = RunConfig(name=f"group-{uuid.uuid4().hex[:12]}", storage_path=str(scratch))
    try:
        _Trainer(
            serve,
            train_loop_config=config,
            torch_config=LoopbackConfig(),
            scaling_config=scaling,
            run_config=run_config,
        ).fit()
    finally:
        shutil.rmtree(scratch / str(run_config.name), ignore_errors=True)


def cause_of(error: Exception) -> str:
    """The worker's own error, out of Ray's wrapping."""
    logger.error("A group failed", exc_info=error)
    causes = list(getattr(error, "worker_failures", {}).values()) or [error]
    # A rank that lost its peer has nothing useful to say.
    cause = min(causes, key=lambda failure: "gloo" in str(failure).lower() or "NCCL" in str(failure))
    if inner := getattr(cause, "health_check_failure", None):
        return f"its process died ({first_line(inner)}), perhaps for lack of memory."
    return traceback.format_exception_only(cause)[0].strip().rstrip(".") + "."
