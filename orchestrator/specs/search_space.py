"""Search spaces that the user did not write out: the default one, and Ray Tune's domains."""

import sys
from typing import Any

from workers.errors import InputError
from workers.spec import has_random_weights, uses_lora, value_at, written_task

_RANKS, _ALPHAS = (4, 16, 64), (16, 32)
# An adapter wants about ten times the learning rate of full weights. With alpha fixed, the best one hardly
# moves with the rank, so one range serves all three ranks.
_LORA_LRS, _FULL_LRS = (1e-4, 3e-4, 1e-3, 3e-3), (1e-5, 3e-5, 1e-4, 3e-4)


def default_space(tree: dict[str, Any]) -> dict[str, Any]:
    """A space of LoRA rank, alpha and learning rate, without those that the rest of the spec fixes."""
    lora = tree.get("lora", {} if uses_lora(tree) else None)
    space: dict[str, Any] = {}
    if isinstance(lora, dict) and not value_at(tree, "model.adapter"):
        space["lora.r"] = list(_RANKS)
        if lora.get("alpha_ratio") is None and "lora.alpha_ratio" not in (tree["sweep"].get("space") or {}):
            space["lora.alpha"] = list(_ALPHAS)
    usual = _FULL_LRS if lora is None and not has_random_weights(tree) else _LORA_LRS
    lrs = [float(f"{lr * written_task(tree).lr_scale:.3g}") for lr in usual]
    space["train.lr"] = lrs if tree["sweep"].get("search") == "grid" else {"log": [lrs[0], lrs[-1]]}
    return space


def is_tune_domain(value: Any) -> bool:
    # Ray is slow to import, and whoever has made a domain has imported it already.
    return isinstance(value, getattr(sys.modules.get("ray.tune.search.sample"), "Domain", ()))


def written_domain(domain: Any) -> list[Any] | dict[str, list[Any]]:
    """Converts a domain such as `tune.loguniform(1e-4, 1e-2)` to what a spec file would have."""
    from ray.tune.search.sample import Categorical, Float, Integer, LogUniform, Uniform

    match domain, domain.get_sampler():
        case Categorical(), Uniform():
            return list(domain.categories)
        case Float(), Uniform():
            return {"uniform": [domain.lower, domain.upper]}
        case Float(), LogUniform():
            return {"log": [domain.lower, domain.upper]}
        case Integer(), Uniform():
            return {"int": [domain.lower, domain.upper - 1]}  # Tune leaves the upper end out
    raise InputError(
        "sweep.space: of Ray Tune's domains, only choice, grid_search, uniform, loguniform and randint "
        "can be searched. Use one of those, or a list."
    )
