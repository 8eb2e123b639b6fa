"""The interface between a training step and a distributed strategy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from workers.compat.deepspeed import full_shape, local_shard
from workers.compat.fused_lora import cast_adapters, fuse_lora, fused_layers
from workers.compat.peft import keep_update_factored
from workers.data.packing.pack import Pack
from workers.engine.ranks import Ranks
from workers.model.fused_kernels import use_fused_kernels
from workers.model.logprobs import ForwardConfig, LogProbModel
from workers.sections import Train

INITIAL_LOSS_SCALE = 2.0**16
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OptimizerState:
    """A checkpoint's optimizer state, in a form that is the same for every strategy and worker count."""

    moments: dict[str, Tensor]  # "<parameter name>.<moment>" → an unpartitioned tensor
    steps: int
    loss_scale: float


class Engine(ABC):
    """One trial's model, optimizer and loss scale on one rank. With a `state`, it resumes."""

    zero_stage: ClassVar[int] = 0
    # Whether all ranks must make the same module calls, because those gather weights or reduce gradients.
    lockstep: ClassVar[bool] = False
    partitions_weights: ClassVar[bool] = False

    def __init__(
        self,
        ranks: Ranks,
        model: PreTrainedModel,
        train: Train,
        dtype: torch.dtype,
        state: OptimizerState | None,
    ) -> None:
        self.ranks, self.model, self.dtype = ranks, model, dtype
        self.device = ranks.device
        self.logprob_model = LogProbModel(model, partitioned=self.partitions_weights).train()
        self.text_config = self.logprob_model.text_config
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.max_grad_norm = train.clip
        if self.trainable:  # or it was loaded only to score
            self.optimizer = make_optimizer(model, train)
        if not self.partitions_weights:  # ZeRO-3 gathers a layer's weights only when that layer is called
            fuse_layers(model)
        self._fused_layers = fused_layers(model)
        self._setup(state, state.loss_scale if state and state.loss_scale > 1 else INITIAL_LOSS_SCALE)

    @abstractmethod
    def _setup(self, state: OptimizerState | None, fp16_scale: float) -> None:
        """Moves the model to its device, and loads `state` into the optimizer."""

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Accumulates this loss's gradient. `last` marks this rank's last micro-batch of the step."""

    @abstractmethod
    def finish_step(self) -> float:
        """Sums gradients over ranks, clips and steps. Returns the norm before clipping.

        If the norm is not finite, the weights are left alone and the loss scale is lowered.
        """

    @property
    @abstractmethod
    def loss_scale(self) -> float:
        """The current fp16 loss scale, or 1 in any other precision."""

    @abstractmethod
    def gather(self, parameter: nn.Parameter) -> Tensor:
        """Returns a whole parameter, on the CPU. Every rank must call it."""

    @abstractmethod
    def gather_moments(self) -> dict[str, Tensor]:
        """Returns `OptimizerState.moments`. Every rank must call it."""

    def begin_step(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def logprobs(self, pack: Pack, forward_config: ForwardConfig, chunks: int) -> Tensor:
        with self.autocast(), cast_adapters(self._fused_layers, self.dtype):
            return cast(Tensor, self.logprob_model(pack, forward_config, chunks))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.logprob_model.eval()
        try:
            with torch.no_grad(), self.autocast(), cast_adapters(self._fused_layers, self.dtype):
                yield
        finally:
            self.logprob_model.train()

    def snapshot_weights(self) -> list[Tensor]:
        """Copies this rank's trainable weights to the CPU. Untrained, they are the reference model's."""
        return [weight.to("cpu", copy=True) for weight in self._local_weights()]

    @contextmanager
    def as_reference_model(self, reference_weights: list[Tensor]) -> Iterator[None]:
        """Swaps in an earlier snapshot, so that no second model is needed. The optimizer is untouched."""
        policy_weights = self.snapshot_weights()
        try:
            self._load_snapshot(reference_weights)
            with cast_adapters(self._fused_layers, self.dtype):  # in place of any cast of the policy
                yield
        finally:
            self._load_snapshot(policy_weights)

    def _load_snapshot(self, snapshot: list[Tensor]) -> None:
        for weight, saved in zip(self._local_weights(), snapshot, strict=True):
            weight.copy_(saved)

    def _local_weights(self) -> list[Tensor]:
        return [local_shard(parameter).data for parameter in self.trainable.values()]

    def close(self) -> None:
        use_fused_kernels(self.model, False)  # the base outlives the trial
        self.ranks.accelerator.free_memory()


def fuse_layers(model: nn.Module) -> None:
    """Swaps in layers that give the same numbers with fewer passes over memory."""
    for module in list(model.modules()):
        fuse_lora(module)
        keep_update_factored(module)
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:  # GPT-2's, written out in eight operations
                setattr(module, name, nn.GELU("tanh"))


def make_optimizer(model: nn.Module, train: Train) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [p for p in trainable if len(full_shape(p)) > 1]
    vectors = [p for p in trainable if len(full_shape(p)) <= 1]  # biases and norms, which do not decay
    decays = [(matrices, train.weight_decay), (vectors, 0.0)]
    groups = [{"params": params, "weight_decay": decay} for params, decay in decays if params]
    lr, betas = 0.0, (train.betas[0], train.betas[1])  # each step sets its own rate
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr, betas, fused=True)
    from workers.compat.bitsandbytes import EightBitAdamW

    return EightBitAdamW(model, groups, lr, betas, paged=train.optimizer == "paged_adamw_8bit")
