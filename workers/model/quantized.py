"""A frozen base in 4 or 8 bits. Only its weights are rounded, so examples in a pack stay independent."""

from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from torch import Tensor, nn


def make_trainable(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Linear4bit):
            # Where it can, evaluation on a CPU repacks the weights into a form that has no gradient.
            module.support_avx512bf16_for_cpu = False
        elif isinstance(module, Linear8bitLt):
            module.__class__ = _Int8Linear


class _Int8Linear(Linear8bitLt):  # type: ignore[misc]
    """LLM.int8() also rounds its input, by outliers that it picks over the whole micro-batch."""

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
        output: Tensor = _Int8Product.apply(x, self.weight.data, self.weight.SCB)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _Int8Product(torch.autograd.Function):
    """Widens the weight again for the backward pass, so that no wide copy is kept."""

    @staticmethod
    def forward(context: Any, x: Tensor, codes: Tensor, largest: Tensor) -> Tensor:
        context.weight = codes, largest
        return nn.functional.linear(x, _widened(codes, largest, x.dtype))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        codes, largest = context.weight
        return gradients[0] @ _widened(codes, largest, gradients[0].dtype), None, None


def _widened(codes: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    """`largest` is each row's greatest magnitude, which the code 127 stands for."""
    return (codes * (largest[:, None] / 127)).to(dtype)
