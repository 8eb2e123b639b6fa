"""What a router does only in training: its noise, and the loss that balances the experts."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from workers.errors import InputError
from workers.model.experts import router_layers
from workers.spec import Spec

_LOSS_WEIGHT = re.compile(r"_loss_(coef|weight)$")


def route_as_at_inference(model: nn.Module) -> None:
    """Keeps modules with jitter out of training mode.

    A jitter of 0 in the config would be another model: PhiMoE also weighs its experts by it at inference.
    """
    for module in model.modules():
        has_jitter = any("jitter" in name for name in vars(module))
        if has_jitter and _leave_training not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_leave_training)


def _leave_training(module: nn.Module, _: Any) -> None:
    module.training = False


def check_router_loss(model: PreTrainedModel, spec: Spec) -> None:
    """Refuses to train routers without the loss that the config asks for, unless the spec says so.

    That loss is a statistic of a whole batch, so it would depend on how a step is split and packed.
    """
    config = model.config.get_text_config()
    if spec.model.router_loss == "skip" or not getattr(config, "output_router_logits", False):
        return
    if (weight := next(_loss_weights(config), None)) and _trains_routers(model, spec):
        other = (
            "leave the routers frozen" if spec.lora else "train an adapter, which leaves the routers frozen"
        )
        instead = "" if spec.model.init else f", or {other}"
        raise InputError(
            f"model.router_loss: this model's config asks for a router loss "
            f"(output_router_logits, {weight}), which cannot be applied. "
            f"Set model.router_loss: skip to train without it{instead}."
        )


def _loss_weights(config: PreTrainedConfig) -> Iterator[str]:
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from _loss_weights(value)
        elif _LOSS_WEIGHT.search(name) and value:
            yield f"{name}: {value}"


def _trains_routers(model: PreTrainedModel, spec: Spec) -> bool:
    if spec.modes["language"] != "lora" or spec.lora is None:
        return spec.modes["language"] == "full"
    named = [*spec.lora.modules_to_save, *([] if spec.lora.targets == "all-linear" else spec.lora.targets)]
    return any(f".{name}." in f".{router}." for router in router_layers(model) for name in named)
