"""Runs a job's metrics beside the training thread, so that one which hangs can be named and left."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from workers.contract.protocol import Abandoned, Channel
from workers.contract.work_queue import POLL_SECONDS
from workers.spec import Spec

T = TypeVar("T")


class MetricThread:
    """One thread loads and calls all of them, since a user's connection or lock may belong to a thread."""

    def __init__(self, spec: Spec, channel: Channel, device: torch.device) -> None:
        self._names = ", ".join(f"{metric.name} ({metric.key})" for metric in spec.metrics)
        self._channel = channel
        self._thread = ThreadPoolExecutor(1, "metrics")
        if device.type == "cuda":
            self._thread.submit(torch.cuda.set_device, torch.cuda.current_device())

    def __call__(self, function: Callable[[], T]) -> T:
        self._channel.waiting_for(self._names)
        try:
            result = self._thread.submit(function)
            while not wait([result], POLL_SECONDS).done:
                if self._channel.waiting_for(self._names) == "stop":
                    raise Abandoned
            return result.result()
        finally:
            self._channel.waiting_for(None)
