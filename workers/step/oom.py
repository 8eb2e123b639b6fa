"""What to give up after running out of memory: the size of micro-batches, or the kept activations."""

from dataclasses import replace

from workers.contract.protocol import MicroBatchLimits
from workers.data.packing.micro_batches import Batch, computed_tokens, micro_batches

_CHECKPOINTING_COST = 1.5  # three passes over the frozen weights in place of two


def shrink(limits: MicroBatchLimits, failed: Batch, is_tree: bool, training: bool) -> MicroBatchLimits | None:
    """Halves the micro-batch that failed, unless that is impossible or slower than checkpointing."""
    checkpointed = None
    if training and limits.can_checkpoint and not limits.activation_checkpointing:
        checkpointed = replace(limits, activation_checkpointing=True)
    if len(failed) < 2:
        return checkpointed
    tokens = computed_tokens(failed, is_tree)
    halved = limits.within(tokens // 2)
    parts = micro_batches(failed, halved.target_tokens, halved.max_tokens, is_tree)
    halved_cost = sum(computed_tokens(part, is_tree) for part in parts)  # each computes a shared prefix again
    return checkpointed if checkpointed and halved_cost > _CHECKPOINTING_COST * tokens else halved
