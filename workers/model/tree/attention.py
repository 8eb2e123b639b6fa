"""Attention over a prefix tree, through transformers' attention and mask interfaces.

A layer makes one variable-length call where that kernel can do its work, and else a call for each block.
Either way, the model's own mask rule, such as a sliding window, applies at each token's depth.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from workers.compat.transformers import attn_implementation, can_set_attn_implementation, eager_attention
from workers.model.tree.blocks import Blocks, as_blocks, block_attention, fused_attention
from workers.model.tree.mask_rule import MaskRule
from workers.model.tree.mixers import use_tree_mixers
from workers.model.tree.tree_pass import TreePass, current_pass
from workers.model.tree.varlen import Sequences, as_sequences, kernel_takes, varlen_attention

# By the model's own implementation. A registered model has a copy of this module, with another `TreePass`,
# and transformers has one table for the process, so each copy's names begin with its package's.
_NAME = __name__.partition(".")[0] + "_prefix_tree"
_NAMES = {"sdpa": _NAME, "eager": f"{_NAME}_explicit"}


@dataclass(frozen=True)
class TreeMask:
    """Passed through the model as its mask, so that activation checkpointing replays a layer with it."""

    current: TreePass
    rule: MaskRule
    eager: bool  # as for capped scores or sinks, which only the model's own function knows about

    def __getitem__(self, parts: tuple[slice, ...]) -> "TreeMask":
        """Layers that reuse earlier keys cut their mask down to the queries whose logits are wanted: all."""
        if any(part not in (slice(None), slice(0, None)) for part in parts):
            raise IndexError("a prefix tree's mask cannot be cut")
        return self

    def blocks_for(self, query: Tensor) -> Blocks:
        current, dtype = self.current, _autocast_dtype(query.device) or query.dtype
        return current.layout(as_blocks, self.rule, self.eager, current.by_branch, query.device, dtype)

    def sequences_for(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Sequences | None:
        """Returns None unless a layer with these inputs makes one variable-length call."""
        if (
            self.eager
            or dropout
            or not self.current.varlen
            or not kernel_takes(*_autocast(query, key, value))
        ):
            return None
        return self.current.layout(as_sequences, self.rule, query.device)


def use_tree_attention(model: PreTrainedModel, enabled: bool) -> bool:
    """Switches the language model's attention, and returns whether it is now tree attention.

    Its convolutions and scans follow the tree too. Outside a `TreePass`, all act as the model's own.
    """
    if enabled:
        use_tree_mixers(model)
    config = model.config.get_text_config()
    switches = _NAMES if enabled else {ours: native for native, ours in _NAMES.items()}
    if (name := switches.get(attn_implementation(config))) and can_set_attn_implementation(model):
        for module in model.modules():  # a vision encoder has another config, and keeps its attention
            if isinstance(module, PreTrainedModel) and module.config is config:
                if can_set_attn_implementation(module):
                    module.set_attn_implementation({"": name})  # a bare name would reach sub-configs too
                break
    return attn_implementation(config) in _NAMES.values()


def uses_eager_attention(config: PreTrainedConfig) -> bool:
    """Eager attention keeps a weight for each pair of tokens until the backward pass."""
    return attn_implementation(config) in ("eager", _NAMES["eager"])


def _mask(native: str, **request: Any) -> Any:
    current = current_pass()
    if current is None:
        return AttentionMaskInterface()[native](**request)
    return TreeMask(current, MaskRule.of(request), native == "eager")


def _attend(
    native: str, module: Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes tensors of (1, heads, tokens, head size), and returns one of (1, tokens, heads, head size)."""
    attention = AttentionInterface()["sdpa"] if native == "sdpa" else eager_attention(module)
    if not isinstance(mask := attention_mask, TreeMask):
        return attention(module, query, key, value, mask, **kwargs)[0], None
    if not mask.eager:
        attention = fused_attention
        query, key, value = _autocast(query, key, value)
    if sequences := mask.sequences_for(query, key, value, kwargs.get("dropout", 0.0)):
        return varlen_attention(query, key, value, sequences, kwargs.get("scaling")), None
    on_block = partial(attention, module, **kwargs)
    return block_attention(on_block, query, key, value, mask.blocks_for(query)), None


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _autocast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as autocast would for SDPA, and does not for `varlen_attn`. Some norms leave queries in fp32."""
    dtype = _autocast_dtype(query.device)
    return (query.to(dtype), key.to(dtype), value.to(dtype)) if dtype else (query, key, value)


for _native, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _native))
    AttentionMaskInterface.register(_name, partial(_mask, _native))
