"""Attention over a prefix tree, through transformers' attention and mask interfaces.

The tree is cut into blocks of neighbouring branches. A block's queries attend to its own keys and its
ancestors' in one call to the model's usual attention, so the cost follows the tree and not the square of the
pack's length. The model's own mask rule, such as a sliding window, applies at each token's depth.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Module, functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from workers.compat.transformers import attn_implementation, can_set_attn_implementation, eager_attention
from workers.data.packing.pack import on_device
from workers.data.packing.partition import cheapest_cuts
from workers.data.packing.prefix_tree import Tree
from workers.model.tree.mixers import use_tree_mixers
from workers.model.tree.tree_pass import current_pass

# The cost of one attention call, and of fetching one ancestor's key, in query-key pairs.
CALL_COST = {"cpu": 2**12, "cuda": 2**18}
FETCH_COST = 64
TILE = 192  # a branch may be cut this often, which skips much of the masked half of its score matrix
LONG_BRANCH = 1024  # from this length on, a causal kernel skips that half by itself

_NAMES = {"sdpa": "prefix_tree", "eager": "prefix_tree_explicit"}  # by the model's own implementation


@dataclass(frozen=True)
class _Block:
    rows: int
    ancestors: Tensor | None  # as indices in the pack
    bias: Tensor | None  # (1, 1, rows, ancestors + rows); None for one whole sequence under the causal rule


@dataclass(frozen=True)
class _Blocks:
    """Passed through the model as its mask, so that activation checkpointing replays a layer with it."""

    blocks: list[_Block]

    def __getitem__(self, parts: tuple[slice, ...]) -> "_Blocks":
        """Layers that reuse earlier keys cut their mask down to the queries whose logits are wanted: all."""
        if any(part not in (slice(None), slice(0, None)) for part in parts):
            raise IndexError("a prefix tree's mask cannot be cut")
        return self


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


def cut_into_blocks(tree: Tree, call_cost: int) -> list[tuple[int, int]]:
    """Returns each block's start and end, for the cheapest way to cut the tree."""
    starts = [range(start, end, TILE if end - start < LONG_BRANCH else end) for start, end in tree.branches]
    bounds = np.array([*chain.from_iterable(starts), len(tree.tokens)])
    ancestors = tree.depth[bounds[:-1]]

    def costs(end: int) -> ArrayLike:
        rows, above = bounds[end] - bounds[:end], ancestors[:end]
        return np.asarray(call_cost + FETCH_COST * above + rows * (above + rows))

    cuts = cheapest_cuts(len(ancestors), costs)
    return sorted((int(bounds[start]), int(bounds[end])) for start, end in cuts)


def _mask(native: str, **request: Any) -> Any:
    current = current_pass()
    if current is None:
        return AttentionMaskInterface()[native](**request)
    tree = current.tree
    device, dtype, window = request["device"], request["dtype"], request.get("local_size")
    depth, subtree_end = on_device(tree.depth, device), on_device(tree.subtree_end, device)
    zero = torch.zeros((), dtype=torch.long, device=device)
    blocks = []
    for start, end in tree.branches if current.by_branch else cut_into_blocks(tree, CALL_COST[device.type]):
        above, rows = tree.ancestors(start), end - start
        length = len(above) + rows
        keys = on_device(np.concatenate([above, np.arange(start, end)]), device)
        ancestors = keys[: len(above)] if len(above) else None
        causal = native == "sdpa" and request["allow_is_causal_skip"] and length < (window or length + 1)
        one_sequence = tree.depth[end - 1] == length - 1
        if causal and one_sequence and (ancestors is None or rows >= max(LONG_BRANCH, 2 * len(above))):
            blocks.append(_Block(rows, ancestors, None))
            continue
        queries = keys[len(above) :, None]
        visible = (keys <= queries) & (queries < subtree_end[keys])
        visible = visible & request["mask_function"](zero, zero, depth[queries], depth[keys][None])
        bias = torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill_(~visible, -torch.inf)
        blocks.append(_Block(rows, ancestors, bias[None, None]))
    return _Blocks(blocks)


def _attend(
    native: str, module: Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes tensors of (1, heads, tokens, head size), and returns one of (1, tokens, heads, head size)."""
    attention = AttentionInterface()["sdpa"] if native == "sdpa" else eager_attention(module)
    if not isinstance(attention_mask, _Blocks):
        return attention(module, query, key, value, attention_mask, **kwargs)[0], None
    if native == "sdpa":
        attention = _fused_attention
    blocks = attention_mask.blocks
    # One split and one fetch for all blocks, since the gradient of each is as large as the pack.
    queries, keys, values = (_by_block(tensor, blocks, tensor is not query) for tensor in (query, key, value))
    outputs = []
    for block, q, k, v in zip(blocks, queries, keys, values, strict=True):
        if block.bias is not None or block.ancestors is None:
            outputs.append(attention(module, q, k, v, block.bias, **kwargs)[0])
        else:  # a causal kernel wants a query for every key
            padded = functional.pad(q, (0, 0, len(block.ancestors), 0))
            outputs.append(attention(module, padded, k, v, None, **kwargs)[0][:, len(block.ancestors) :])
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0].contiguous(), None


def _by_block(tensor: Tensor, blocks: list[_Block], with_ancestors: bool) -> list[Tensor]:
    parts = list(tensor.split([block.rows for block in blocks], 2)) if len(blocks) > 1 else [tensor]
    indices = {i: block.ancestors for i, block in enumerate(blocks) if block.ancestors is not None}
    if with_ancestors and indices:
        fetched = tensor.index_select(2, torch.cat(list(indices.values())))
        for index, above in zip(indices, fetched.split([*map(len, indices.values())], 2), strict=True):
            parts[index] = torch.cat([above, parts[index]], 2)
    return parts


def _fused_attention(
    module: Module, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    groups = query.shape[1] // key.shape[1]
    # CUDA kernels support grouped-query attention only in half precision, and without a mask.
    if query.is_cuda and groups > 1 and (bias is not None or value.dtype == torch.float32):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling")
    grouped = key.shape[1] != query.shape[1]
    output = functional.scaled_dot_product_attention(
        query, key, value, bias, dropout, is_causal=bias is None, scale=scale, enable_gqa=grouped
    )
    return output.transpose(1, 2), None


for _native, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _native))
    AttentionMaskInterface.register(_name, partial(_mask, _native))
