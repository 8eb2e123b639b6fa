"""Collectives over plain Python values."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator

from workers.errors import RunError

T = TypeVar("T")

# Rank 0 may upload or score for hours. A rank that dies ends the wait at once, by closing its connections.
_NO_TIMEOUT = timedelta(days=14)


@dataclass
class _OneProcess:
    """Takes the place of an `Accelerator`, whose state is global and may be the caller's."""

    device: torch.device
    num_processes, process_index = 1, 0
    backward = staticmethod(torch.Tensor.backward)
    clip_grad_norm_ = staticmethod(torch.nn.utils.clip_grad_norm_)


class Ranks:
    """The process group. Every method is a collective: all ranks must call it, in the same order.

    All go over gloo. Waiting in NCCL would keep a GPU at 100%, and wait for the kernels that it has queued.
    """

    def __init__(self, accelerator: Accelerator, expected: int) -> None:
        # Misconfigured on CPUs, Accelerate reports one process and never synchronises.
        if accelerator.num_processes != expected:
            raise RunError(f"Accelerate sees {accelerator.num_processes} of the {expected} workers.")
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index
        self.is_main = self.rank == 0
        self.count = expected
        self.device: torch.device = accelerator.device
        self._group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT) if expected > 1 else None

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[int]) -> list[int]:
        return [int(value) for value in self._reduce(values, dist.ReduceOp.MAX)]

    def min(self, value: int) -> int:
        return -self.max([-value])[0]

    def any(self, value: bool) -> bool:
        return self.max([value])[0] > 0

    def barrier(self) -> None:
        """Waits for slow work of some ranks here, and not in the next collective on tensors."""
        self.any(False)

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value, on every rank."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def _reduce(self, values: Sequence[float], operation: dist.ReduceOp.RedOpType) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, operation, self._group)
        return tensor.tolist()


def one_process(device: torch.device) -> Ranks:
    return Ranks(_OneProcess(device), 1)
