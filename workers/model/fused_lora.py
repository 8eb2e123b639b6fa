"""Layers that give the same numbers with fewer passes over memory. They replace instances, never classes."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D


def fuse(model: nn.Module) -> None:
    """Not for ZeRO-3, which gathers a layer's weights only when that layer is called."""
    for module in list(model.modules()):
        if type(module) is lora.Linear and _is_plain(module):
            module.__class__ = _LoraLinear
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:  # GPT-2's, written out in eight operations
                setattr(module, name, nn.GELU("tanh"))


def _is_plain(layer: Any) -> bool:
    (name,) = layer.active_adapters
    return (
        type(layer.base_layer) in (nn.Linear, Conv1D)
        and not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
        and name not in layer.lora_variant
        and layer.lora_B[name].bias is None
    )


class _LoraLinear(lora.Linear):  # type: ignore[misc]
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        (name,) = self.active_adapters
        drops = self.training and not isinstance(self.lora_dropout[name], nn.Identity)
        base, device = self.base_layer, x.device.type
        recast = torch.is_autocast_enabled(device) and base.weight.dtype != torch.get_autocast_dtype(device)
        if drops or recast or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)
        weight = base.weight.T if isinstance(base, Conv1D) else base.weight
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        return _LoraProduct.apply(x, weight, base.bias, down, up, self.scaling[name])  # type: ignore[no-untyped-call]


class _LoraProduct(torch.autograd.Function):
    """x Wᵀ + b + s x Aᵀ Bᵀ, in the frozen weight's precision.

    The low-rank term is added inside its matrix product, both ways, and is scaled while it is narrow.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        context.scale = scale
        rows = x.reshape(-1, x.shape[-1]).to(weight.dtype)
        down, up = down.to(weight.dtype), up.to(weight.dtype)
        narrow = (rows @ down.T).mul_(scale)
        context.save_for_backward(rows, narrow, weight, down, up)
        output = rows.new_empty(*x.shape[:-1], len(weight))  # not a view, so that the model may write to it
        flat = output.view(-1, len(weight))
        torch.mm(rows, weight.T, out=flat) if bias is None else torch.addmm(bias, rows, weight.T, out=flat)
        flat.addmm_(narrow, up.T)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, weight, down, up = context.saved_tensors
        wide = gradients[0].reshape(-1, len(weight))
        of_narrow = (wide @ up).mul_(context.scale)
        of_x = None
        if context.needs_input_grad[0]:
            of_x = (wide @ weight).addmm_(of_narrow, down).view(*gradients[0].shape[:-1], rows.shape[-1])
        return of_x, None, None, of_narrow.T @ rows, wide.T @ narrow, None
