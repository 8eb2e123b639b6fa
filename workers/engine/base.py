"""What the loop asks of a way to spread training over ranks. An engine serves one trial."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.data.packing.pack import Pack
from workers.engine.optimizers import make_optimizer
from workers.engine.ranks import Ranks
from workers.model.logprobs import ForwardConfig, LogProbModel
from workers.sections import Compute, Train

INITIAL_LOSS_SCALE = 2.0**16


@dataclass(frozen=True)
class OptimizerState:
    """The same for any strategy and worker count."""

    moments: dict[str, Tensor]  # "<parameter name>.<moment>" → a whole tensor
    steps: int
    loss_scale: float


class Engine(ABC):
    # Whether all ranks must make the same module calls, because those gather weights or reduce gradients.
    lockstep: ClassVar[bool]
    partitions_weights: ClassVar[bool] = False

    def __init__(
        self,
        ranks: Ranks,
        model: PreTrainedModel,
        train: Train,
        dtype: torch.dtype,
        state: OptimizerState | None,
    ) -> None:
        self.ranks, self.device, self.dtype = ranks, ranks.device, dtype
        self.logprob_model = LogProbModel(model, partitioned=self.partitions_weights).train()
        self.model, self.text_config = model, self.logprob_model.text_config
        self.trainable: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.clip = train.clip
        self.optimizer = make_optimizer(model, train)
        self._start(state, state.loss_scale if state and state.loss_scale > 1 else INITIAL_LOSS_SCALE)

    @classmethod
    @abstractmethod
    def make_accelerator(cls, compute: Compute, use_gpu: bool, dtype: torch.dtype) -> Any:
        """The process's one `Accelerator`."""

    @classmethod
    def loading(cls, accelerator: Any, trains_base: bool) -> AbstractContextManager[None]:
        """Surrounds loading a model and giving it an adapter. Every rank must do both."""
        return nullcontext()

    @abstractmethod
    def _start(self, state: OptimizerState | None, fp16_scale: float) -> None:
        """Puts the model on its device, and takes up `state` if the trial is resuming."""

    @abstractmethod
    def score(self, pack: Pack, forward_config: ForwardConfig, chunks: int) -> Tensor:
        """The scorer's forward pass."""

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds this loss's gradient to the step's. `last` marks this rank's last micro-batch."""

    @abstractmethod
    def finish_step(self) -> float:
        """Sums gradients over ranks, clips and steps. Returns the norm before clipping.

        If the norm is not finite, the weights are left alone and the loss scale is lowered.
        """

    @property
    @abstractmethod
    def loss_scale(self) -> float:
        """1 unless computing in fp16."""

    @abstractmethod
    def gather(self, parameter: nn.Parameter) -> Tensor:
        """A whole parameter, on the CPU."""

    @abstractmethod
    def gather_moments(self) -> dict[str, Tensor]:
        """As `OptimizerState` has them."""

    def copy_weights(self) -> list[Tensor]:
        """This rank's part of the trainable weights, in main memory."""
        return [held.to("cpu", copy=True) for held in self._held()]

    @contextmanager
    def swapped_for(self, weights: list[Tensor]) -> Iterator[None]:
        """Computes with a copy from an engine like this one, and leaves the optimizer as it is."""
        own = self.copy_weights()
        try:
            self._assign(weights)
            yield
        finally:
            self._assign(own)

    def _assign(self, weights: list[Tensor]) -> None:
        for held, weight in zip(self._held(), weights, strict=True):
            held.copy_(weight)

    def _held(self) -> list[Tensor]:
        return [parameter.data for parameter in self.trainable.values()]

    def begin_step(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.logprob_model.eval()
        try:
            with torch.no_grad(), self.autocast():
                yield
        finally:
            self.logprob_model.train()

    def close(self) -> None:
        self.ranks.accelerator.free_memory()
