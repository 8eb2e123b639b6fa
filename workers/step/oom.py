"""Redoes work that ran out of memory, with smaller micro-batches or activation checkpointing."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from workers.contract.protocol import MicroBatchLimits, RestartSmaller
from workers.data.packing.micro_batches import Batch, computed_tokens, micro_batches
from workers.engine import Engine
from workers.errors import is_out_of_memory
from workers.step.memory import set_activation_checkpointing

T = TypeVar("T")
_CHECKPOINTING_COST = 1.5  # three passes over the frozen weights in place of two


@dataclass
class OOMRetry:
    engine: Engine
    limits: MicroBatchLimits  # this rank's own, which only ever shrink
    share_prefixes: bool
    note: Callable[[str], None]
    current: Batch = field(default_factory=list)  # the micro-batch under way, which `attempt` must set

    def run(self, attempt: Callable[[], T], training: bool) -> T:
        """Repeats `attempt` until it fits. Ranks in lockstep cannot retry alone, so their group restarts."""
        while True:
            self.current = []
            try:
                return attempt()
            except Exception as error:
                smaller = self._smaller_limits(training) if is_out_of_memory(error) else None
                if smaller is None:
                    raise
                if self.engine.lockstep:
                    raise RestartSmaller(smaller, smaller.change_from(self.limits)) from error
            # Only here is the error gone, and with it the tensors that its frames held.
            gc.collect()
            torch.cuda.empty_cache()
            self.note(smaller.change_from(self.limits))
            self.limits = smaller
            set_activation_checkpointing(self.engine.model, smaller.activation_checkpointing)

    def _smaller_limits(self, training: bool) -> MicroBatchLimits | None:
        """Halves the micro-batch that failed, unless that is impossible or slower than checkpointing."""
        checkpointed = None
        if training and self.limits.can_checkpoint and not self.limits.activation_checkpointing:
            checkpointed = replace(self.limits, activation_checkpointing=True)
        if len(self.current) < 2:
            return checkpointed
        tokens = computed_tokens(self.current, self.share_prefixes)
        halved = self.limits.within(tokens // 2)
        parts = micro_batches(self.current, halved.target_tokens, halved.max_tokens, self.share_prefixes)
        # Each part computes a shared prefix again.
        halved_cost = sum(computed_tokens(part, self.share_prefixes) for part in parts)
        return checkpointed if checkpointed and halved_cost > _CHECKPOINTING_COST * tokens else halved
