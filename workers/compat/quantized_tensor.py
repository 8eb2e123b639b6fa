"""A quantized weight that passes for an ordinary one, for weights that no bitsandbytes layer can hold.

bitsandbytes' `replace_parameter_4bit` does not serve. Autograd would keep every layer's dequantized experts
until the backward pass, and PEFT 0.22 adds its update once more on each call of a parametrized weight.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Rows = slice | Tensor  # an index into the first dimension: for a stack of experts, some of them
Compute = Callable[[Rows], Tensor]

NF4_BLOCK = 64  # weights that share a scale
NF4_SCALE_BLOCK = 256  # scales that share a scale of their own
_ALL = slice(None)
_QUANTIZED_AT_ONCE = 2**16  # blocks, since a CPU needs several fp32 copies of them
_DEQUANTIZED_AT_ONCE = 2**24  # blocks, since the kernels count weights in 32 bits
aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """Has a weight's shape and dtype, and dequantizes it for the length of each operation.

    Autograd sees only this wrapper, so it saves no copy, and the backward pass dequantizes again. A view is
    another wrapper, and so is the sum of a stack and its LoRA update, which PEFT makes with `baddbmm`.
    """

    compute: Compute  # makes a new tensor on each call
    stored_bytes: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, compute: Compute, stored_bytes: int) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self.compute, self.stored_bytes = compute, stored_bytes
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, weight, rest = kwargs or {}, args[0], args[1:]
        if func._can_decompose():  # in inference mode, where `linear` and `reshape` arrive whole
            return func.decompose(*args, **kwargs)
        if func is aten.set_.source_Tensor and rest[0] is weight:  # as a parametrization is registered
            return weight
        if func._schema.is_mutable and any(
            isinstance(t, cls) for t in tree_leaves(kwargs.get("out", weight))
        ):
            raise RuntimeError(f"A quantized weight cannot be changed in place, as {func} would.")
        if isinstance(weight, cls):
            if func is aten.index.Tensor and len(rest[0]) == 1:  # a decoding step's few experts
                return weight.compute(rest[0][0])
            if func is aten.baddbmm.default:
                return weight._with_update(*rest, **kwargs)
            if func.is_view:
                return weight._view(func, rest, kwargs)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(_ALL), (args, kwargs))
        return func(*args, **kwargs)

    def _meta(self) -> Tensor:
        storage = torch.empty(0, dtype=self.dtype, device="meta")
        return storage.set_(storage.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def _with_update(self, left: Tensor, right: Tensor, **scales: float) -> "QuantizedTensor":
        base = self.compute

        def compute(rows: Rows) -> Tensor:
            return base(rows).baddbmm_(left[rows], right[rows], **scales)

        return QuantizedTensor(self, self.device, compute, self.stored_bytes)

    def _view(self, func: Any, rest: Any, kwargs: Any) -> Any:
        base, count = self.compute, len(self)

        def compute(rows: Rows) -> Any:
            if func is aten.detach.default:
                return base(rows)
            if func is aten.select.int and rest[0] == 0:  # one expert, in a loop over them
                return base(slice(rest[1] % count, rest[1] % count + 1))[0][rows]
            return func(base(_ALL), *rest, **kwargs)[rows]

        with torch.inference_mode(self.is_inference()), torch.no_grad():  # a view must be of its base's kind
            like = func(self._meta(), *rest, **kwargs)
            if not isinstance(like, Tensor):  # several views, which share one copy
                return compute(_ALL)
            return QuantizedTensor(like, self.device, compute, self.stored_bytes)


def quantize(weight: Tensor, kind: str, device: torch.device) -> QuantizedTensor:
    """Stores a weight on `device`, as `nf4` or `int8`."""
    like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    compute, stored = {"nf4": _nf4, "int8": _int8}[kind](weight.detach().to(device), like)
    return QuantizedTensor(like, stored[0].device, compute, sum(tensor.nbytes for tensor in stored))


def _nf4(weight: Tensor, like: Tensor) -> tuple[Compute, list[Tensor]]:
    """Gives the values of bitsandbytes' `quantize_4bit` with `compress_statistics`, a part at a time."""
    from bitsandbytes import functional as bnb

    flat = weight.flatten()
    if spare := -len(flat) % NF4_BLOCK:
        flat = torch.nn.functional.pad(flat, (0, spare))
    parts = [
        bnb.quantize_4bit(part, blocksize=NF4_BLOCK, quant_type="nf4")
        for part in flat.view(-1, NF4_BLOCK).split(_QUANTIZED_AT_ONCE)
    ]
    codes = torch.cat([packed for packed, _ in parts]).view(-1, NF4_BLOCK // 2)
    absmax = torch.cat([state.absmax for _, state in parts])
    mean = absmax.mean()
    scale_codes, scale_state = bnb.quantize_blockwise(absmax - mean, blocksize=NF4_SCALE_BLOCK)

    def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
        # A block a row, since the AVX-512 kernel takes the wrong scales where a block spans two rows.
        shape = torch.Size([len(scales), NF4_BLOCK])
        state = bnb.QuantState(scales, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=like.dtype)
        values: Tensor = bnb.dequantize_4bit(packed.reshape(-1, 1), state)
        return values

    def compute(rows: Rows) -> Tensor:
        packed, scales = codes, bnb.dequantize_blockwise(scale_codes, scale_state) + mean
        shape, has_whole_blocks = like.shape, like.stride(0) % NF4_BLOCK == 0
        if has_whole_blocks:  # so that only these rows need to be dequantized
            packed, scales = packed.view(len(like), -1)[rows], scales.view(len(like), -1)[rows]
            shape = scales.shape[:-1] + like.shape[1:]
        split = (t.split(_DEQUANTIZED_AT_ONCE) for t in (packed.view(-1, NF4_BLOCK // 2), scales.flatten()))
        pieces = [dequantize(*part) for part in zip(*split, strict=True)]
        values = (
            (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).flatten()[: math.prod(shape)].view(shape)
        )
        return values if has_whole_blocks else values[rows]

    return compute, [codes, scale_codes, scale_state.absmax]


def _int8(weight: Tensor, like: Tensor) -> tuple[Compute, list[Tensor]]:
    """Gives each vector along the last dimension a scale, as bitsandbytes does in a linear layer."""
    scales = weight.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 127
    codes = (weight / scales).round_().to(torch.int8)

    def compute(rows: Rows) -> Tensor:
        picked = codes[rows]
        return torch.mul(picked, scales[rows], out=torch.empty_like(picked, dtype=like.dtype))

    return compute, [codes, scales]
