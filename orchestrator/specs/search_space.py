"""Search spaces that the user did not write out: the default one, and Ray Tune's domains."""

import sys
from collections.abc import Mapping
from typing import Any

from workers.errors import InputError
from workers.spec import has_random_weights, uses_lora, value_at, written_task

# An adapter wants about ten times the learning rate of full weights. With alpha fixed, the best one hardly
# moves with the rank, so one range serves every rank.
_LORA_LRS, _FULL_LRS = (1e-4, 3e-4, 1e-3, 3e-3), (1e-5, 3e-5, 1e-4, 3e-4)


def default_space(tree: dict[str, Any]) -> dict[str, Any]:
    """A space of LoRA rank, alpha and learning rate, without those that the rest of the spec fixes."""
    lora = tree.get("lora", {} if uses_lora(tree) else None)
    space: dict[str, Any] = {}
    if isinstance(lora, dict) and not value_at(tree, "model.adapter"):
        space["lora.r"] = [4, 16, 64]
    if tree["sweep"]["search"] == "auto":  # which finds its own learning rates, and may look beyond 64
        return {key: [*ranks, 128] for key, ranks in space.items() if value_at(tree, key) is None}
    has_ratio = value_at(tree, "lora.alpha_ratio") or "lora.alpha_ratio" in (tree["sweep"].get("space") or {})
    if space and not has_ratio:
        space["lora.alpha"] = [16, 32]
    usual = _FULL_LRS if lora is None and not has_random_weights(tree) else _LORA_LRS
    lrs = [float(f"{lr * written_task(tree).lr_scale:.3g}") for lr in usual]
    space["train.lr"] = lrs if tree["sweep"].get("search") == "grid" else {"log": [lrs[0], lrs[-1]]}
    return space


def from_tune(value: Any) -> Any:
    """Converts a domain such as `tune.loguniform(1e-4, 1e-2)` to what a file would have. Others stay."""
    if isinstance(value, Mapping) and list(value) == ["grid_search"]:
        return value["grid_search"]
    # Ray is slow to import, and whoever has made a domain has imported it already.
    sample: Any = sys.modules.get("ray.tune.search.sample")
    if not (hasattr(sample, "Domain") and isinstance(value, sample.Domain)):
        return value
    match value, value.get_sampler():
        case sample.Categorical(), sample.Uniform():
            return list(value.categories)
        case sample.Float(), sample.Uniform():
            return {"uniform": [value.lower, value.upper]}
        case sample.Float(), sample.LogUniform():
            return {"log": [value.lower, value.upper]}
        case sample.Integer(), sample.Uniform():
            return {"int": [value.lower, value.upper - 1]}  # Tune leaves the upper end out
    known = "choice, grid_search, uniform, loguniform and randint"
    raise InputError(f"sweep.space: of Ray Tune's domains, only {known} can be searched. Use one, or a list.")
