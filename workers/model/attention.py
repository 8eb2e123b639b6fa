"""Attention over a prefix tree, through transformers' attention and mask interfaces.

The tree is cut into blocks of neighbouring branches. A block's queries meet its own keys and its ancestors',
in one call to the attention that the model would use anyway, so the cost follows the tree and not the square
of the pack. The model's own mask rule, such as a sliding window, applies at each token's depth.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from workers.data.packing.pack import on_device
from workers.data.packing.partition import cheapest_cuts
from workers.data.packing.prefix_tree import Tree

# What a call, and fetching one ancestor's key, cost in pairs of a query and a key.
CALL_COST = {"cpu": 2**12, "cuda": 2**18}
FETCH_COST = 64
TILE = 192  # a branch may be cut this often, which spares much of the masked half of its square
LONG_BRANCH = 1024  # from here on, a causal kernel spares that by itself

_NAMES = {"sdpa": "prefix_tree", "eager": "prefix_tree_explicit"}  # by the model's own implementation
_TREE: ContextVar[Tree | None] = ContextVar("tree", default=None)


@dataclass(frozen=True)
class _Block:
    rows: int
    ancestors: Tensor | None  # as indices in the pack
    bias: Tensor | None  # (rows, ancestors + rows); None for one whole sequence under the causal rule


@dataclass(frozen=True)
class _Blocks:
    """Travels through the model in place of a mask, and so is still there when a layer is recomputed."""

    blocks: list[_Block]


def use_tree_attention(model: PreTrainedModel, wanted: bool) -> bool:
    """Returns whether the model has it now. Outside `attending`, it acts as the model's own attention."""
    config = model.config.get_text_config()
    names = _NAMES if wanted else {ours: own for own, ours in _NAMES.items()}
    # Older models pick a class or a branch of code by this name, and would not call the interface.
    if config._attn_implementation in names and model._can_set_attn_implementation():
        config._attn_implementation = names[config._attn_implementation]
    return config._attn_implementation in _NAMES.values()


def keeps_weights(config: Any) -> bool:
    """Whether attention holds a weight for each pair of tokens until the backward pass."""
    return config._attn_implementation in ("eager", _NAMES["eager"])


@contextmanager
def attending(tree: Tree) -> Iterator[None]:
    token = _TREE.set(tree)
    try:
        yield
    finally:
        _TREE.reset(token)


def cut(tree: Tree, call_cost: int) -> list[tuple[int, int]]:
    """Each block's start and end: the cuts that cost the least."""
    starts = [range(start, end, TILE if end - start < LONG_BRANCH else end) for start, end in tree.branches]
    places = np.array([*chain.from_iterable(starts), len(tree.tokens)])
    ancestors = tree.depth[places[:-1]]

    def costs(end: int) -> ArrayLike:
        rows, above = places[end] - places[:end], ancestors[:end]
        return np.asarray(call_cost + FETCH_COST * above + rows * (above + rows))

    return sorted(
        (int(places[start]), int(places[end])) for start, end in cheapest_cuts(len(ancestors), costs)
    )


def _mask(own: str, **request: Any) -> Any:
    tree = _TREE.get()
    if tree is None:
        return AttentionMaskInterface()[own](**request)
    device, dtype, window = request["device"], request["dtype"], request.get("local_size")
    depth, subtree_end = on_device(tree.depth, device), on_device(tree.subtree_end, device)
    zero = torch.zeros((), dtype=torch.long, device=device)
    blocks = []
    for start, end in cut(tree, CALL_COST[device.type]):
        above, rows = tree.ancestors(start), end - start
        length = len(above) + rows
        keys = on_device(np.concatenate([above, np.arange(start, end)]), device)
        ancestors = keys[: len(above)] if len(above) else None
        causal = own == "sdpa" and request["allow_is_causal_skip"] and length < (window or length + 1)
        one_sequence = tree.depth[end - 1] == length - 1
        if causal and one_sequence and (ancestors is None or rows >= max(LONG_BRANCH, 2 * len(above))):
            blocks.append(_Block(rows, ancestors, None))
            continue
        queries = keys[len(above) :, None]
        seen = (keys <= queries) & (queries < subtree_end[keys])
        seen = seen & request["mask_function"](zero, zero, depth[queries], depth[keys][None])
        bias = torch.zeros(seen.shape, dtype=dtype, device=device).masked_fill_(~seen, -torch.inf)
        blocks.append(_Block(rows, ancestors, bias))
    return _Blocks(blocks)


def _attend(
    own: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Tensors come as (1, heads, tokens, size), and leave as (1, tokens, heads, size)."""
    if not isinstance(attention_mask, _Blocks):
        return _own_attention(own, module)(module, query, key, value, attention_mask, **options)[0], None
    attention = _fused_attention if own == "sdpa" else _own_attention(own, module)
    # One split and one fetch for all blocks, since the gradient of each is as large as the pack.
    queries, keys, values = (
        _by_block(tensor, attention_mask.blocks, tensor is not query) for tensor in (query, key, value)
    )
    outputs = []
    for block, q, k, v in zip(attention_mask.blocks, queries, keys, values, strict=True):
        if block.bias is not None:
            outputs.append(attention(module, q, k, v, block.bias[None, None], **options)[0])
        elif block.ancestors is None:
            outputs.append(attention(module, q, k, v, None, **options)[0])
        else:  # a causal kernel wants a query for every key
            padded = nn.functional.pad(q, (0, 0, len(block.ancestors), 0))
            outputs.append(attention(module, padded, k, v, None, **options)[0][:, len(block.ancestors) :])
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0].contiguous(), None


def _by_block(tensor: Tensor, blocks: list[_Block], with_ancestors: bool) -> list[Tensor]:
    parts = list(tensor.split([block.rows for block in blocks], 2)) if len(blocks) > 1 else [tensor]
    wanted = {i: block.ancestors for i, block in enumerate(blocks) if block.ancestors is not None}
    if with_ancestors and wanted:
        fetched = tensor.index_select(2, torch.cat(list(wanted.values())))
        for index, above in zip(wanted, fetched.split([len(one) for one in wanted.values()], 2), strict=True):
            parts[index] = torch.cat([above, parts[index]], 2)
    return parts


def _own_attention(own: str, module: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    """A model whose attention PyTorch cannot fuse, as with capped scores, defines it in its own file."""
    function: Callable[..., tuple[Tensor, Any]] = (
        AttentionInterface()[own]
        if own == "sdpa"
        else sys.modules[type(module).__module__].eager_attention_forward
    )
    return function


def _fused_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    groups = query.shape[1] // key.shape[1]
    # A GPU's kernels share a key between heads only in half precision, and without a mask.
    if query.is_cuda and groups > 1 and (bias is not None or value.dtype == torch.float32):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    output = nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        bias,
        options.get("dropout", 0.0),
        is_causal=bias is None,
        scale=options.get("scaling"),
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return output.transpose(1, 2), None


for _own, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _own))
    AttentionMaskInterface.register(_name, partial(_mask, _own))
