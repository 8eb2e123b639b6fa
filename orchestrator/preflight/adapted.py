"""Lists what an adapter trains, from the model that PEFT has built."""

from collections import defaultdict

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from orchestrator.preflight.report import Adapted
from workers.model.experts import find_mixtures


def adapted_layers(model: nn.Module) -> list[Adapted]:
    """Groups the adapted layers by name and rank. An expert's name starts at the module that holds it."""
    experts = {name: mixture for mixture in find_mixtures(model) for name in mixture.names}
    groups = defaultdict[tuple[str, bool, int, bool], list[int]](list)
    for path, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        is_fused = isinstance(layer, ParamWrapper)
        path = path.replace(".base_layer", "") + (f".{layer.parameter_name}" if is_fused else "")
        parts = [part for part in path.split(".") if not part.isdigit()]
        if mixture := experts.get(path):
            name = ".".join(part for part in mixture.local(path).split(".") if not part.isdigit())
        else:
            name = parts[-1]
        own = (weight for key, weight in layer.named_parameters() if not key.startswith("base_layer."))
        (rank,) = layer.r.values()
        groups[name, path in experts, rank, is_fused].append(sum(weight.numel() for weight in own))
    return [
        Adapted(name, is_expert, is_fused, rank, len(sizes), sum(sizes))
        for (name, is_expert, rank, is_fused), sizes in sorted(groups.items())
    ]


def frozen_experts(model: nn.Module) -> int:
    """Counts the experts' weights that are neither adapted nor trained."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    adapted = {layer.get_param() if isinstance(layer, ParamWrapper) else layer.weight for layer in layers}
    weights = [
        weight
        for mixture in find_mixtures(model)
        for weight in (*mixture.stacks.values(), *(layer.weight for layer in mixture.layers.values()))
    ]
    return sum(weight.numel() for weight in weights if not (weight in adapted or weight.requires_grad))
