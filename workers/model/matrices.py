"""The language model's modules between its embeddings and its head, and how much of each a token uses."""

from torch import nn
from transformers import PreTrainedModel

from workers.compat.deepspeed import full_shape
from workers.model.experts import Mixture, find_mixtures
from workers.model.vision.parts import text_modules

_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def body_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    ends = {*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules()}
    modules = text_modules(model).items()
    return {name: part for name, part in modules if part not in ends and not isinstance(part, nn.Embedding)}


def expert_shares(model: PreTrainedModel) -> dict[nn.Module, float]:
    """Maps each module of the routed experts, and of their adapters, to the share that a token uses."""
    config = model.config.get_text_config()
    active = next(filter(None, (getattr(config, key, None) for key in _ACTIVE_EXPERTS)), 1)
    active = max(active) if isinstance(active, list | tuple) else active
    shares: dict[nn.Module, float] = {}
    for mixture in find_mixtures(model):
        for name, count in _holders(model, mixture).items():
            shares |= dict.fromkeys(model.get_submodule(name).modules(), min(1, active / count))
    return shares


def _holders(model: PreTrainedModel, mixture: Mixture) -> dict[str, int]:
    """Names the block's children that hold experts, with how many each has."""

    def holder(name: str) -> str:
        return f"{mixture.block}.{mixture.local(name).partition('.')[0]}"

    lists = {name: len(list(model.get_submodule(name).children())) for name in map(holder, mixture.layers)}
    return lists | {holder(name): full_shape(stack)[0] for name, stack in mixture.stacks.items()}
