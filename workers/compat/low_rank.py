"""A stack of experts' weights plus their LoRA update, multiplied without ever forming the sum.

PEFT adds the update to the whole stack in every forward pass. That keeps a second copy of all experts for the
backward pass, computes a gradient of their size, and reads every expert for each generated token.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from workers.compat.deepspeed import is_partitioned

_ALIGNMENT = 8  # a grouped matmul needs rows of a multiple of 16 bytes
_METADATA = {"shape", "dtype", "device", "ndim", "dim", "size", "numel", "data_ptr", "is_cuda", "__len__"}
_GROUPED = {"_grouped_mm", "grouped_mm_fallback"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"} | _GROUPED


class LowRankSum(Tensor):
    """Stands for `base + left @ right` in the model's own code. An unforeseen operation gets the real sum."""

    parts: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(cls, base: Tensor, left: Tensor, right: Tensor) -> "LowRankSum":
        # NaN, so that a kernel which reads the memory itself gives no plausible result.
        lazy = left.new_full((), torch.nan).expand(base.shape).as_subclass(cls)
        lazy.parts = base, left, right
        return lazy

    @classmethod
    def aligned(cls, base: Tensor, left: Tensor, right: Tensor) -> "LowRankSum":
        """Pads the rank with zeros, so that any rank suits a grouped matmul."""
        extra, pad = -left.shape[-1] % _ALIGNMENT, torch.nn.functional.pad
        return cls.of(base, pad(left, (0, extra)).contiguous(), pad(right, (0, 0, 0, extra)).contiguous())

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # of a property
        match name, args:
            case _, (LowRankSum() as weight, *rest) if name in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(weight, *rest, **kwargs)
            case "requires_grad", (LowRankSum() as weight,):
                return weight.parts[1].requires_grad
            case "transpose", (LowRankSum() as weight, int(one), int(other)) if _are_last(weight, one, other):
                base, left, right = weight.parts
                return cls.of(base.transpose(-2, -1), right.mT, left.mT)
            case "__getitem__", (LowRankSum() as weight, experts) if _picks_experts(weight, experts):
                return cls.of(*(part[experts] for part in weight.parts))
            case "linear", (x, LowRankSum() as weight, *bias):
                base, left, right = weight.parts
                return func(x, base, *bias, **kwargs) + func(func(x, right), left)
            case _, (x, LowRankSum() as weight, *rest) if name in _PRODUCTS and _is_plain(x, kwargs):
                options = kwargs
                return _multiply(lambda a, b: func(a, b, *rest, **options), x, *weight.parts)
            case "bmm", (LowRankSum() as weight, x) if _is_plain(x, kwargs):
                base, left, right = weight.parts
                return func(base, x) + func(left, func(right, x))
        args, kwargs = tree_map_only(cls, _summed, (args, kwargs))
        return func(*args, **kwargs)


def _summed(weight: LowRankSum) -> Tensor:
    base, left, right = weight.parts
    return base + (left @ right).to(base.dtype)


def _is_plain(x: Tensor, options: dict[str, Any]) -> bool:
    """Whether a product can be taken one factor after the other."""
    return x.ndim > 1 and options.get("bias") is None and options.get("out") is None


def _are_last(weight: Tensor, *dims: int) -> bool:
    return {dim % weight.ndim for dim in dims} == {weight.ndim - 2, weight.ndim - 1}


def _picks_experts(weight: Tensor, index: Any) -> bool:
    return weight.ndim == 3 and (type(index) is int or (isinstance(index, Tensor) and index.ndim <= 1))


Product = Callable[[Tensor, Tensor], Tensor]


def _multiply(product: Product, x: Tensor, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    update = product(product(x, left), right)
    stack = base._base
    if stack is not None and is_partitioned(stack) and base.shape == stack.mT.shape:
        return cast(Tensor, _ReleasingProduct.apply(x, stack, product)) + update  # type: ignore[no-untyped-call]
    return product(x, base) + update


class _ReleasingProduct(torch.autograd.Function):
    """Multiplies by a frozen stack's transpose. Saved as a view, it would keep what ZeRO-3 has gathered."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, product: Product) -> Tensor:
        ctx.stack, ctx.product = stack, product
        return product(x, stack.mT)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.product(grads[0].contiguous(), ctx.stack), None, None
