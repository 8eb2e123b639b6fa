"""Search spaces that the user did not write out: the default one, and Ray Tune's domains."""

from typing import Any

from workers.errors import InputError
from workers.spec import is_adapted, is_new, written_task

_RANKS, _ALPHAS = [4, 16, 64], [16, 32]
# An adapter wants about ten times the rate of full weights. With alpha fixed, the best rate hardly moves
# with the rank, so one range serves all three.
_ADAPTER_RATES, _FULL_RATES = [1e-4, 3e-4, 1e-3, 3e-3], [1e-5, 3e-5, 1e-4, 3e-4]


def default_space(tree: dict[str, Any]) -> dict[str, Any]:
    """Rank, alpha and rate, without those that the rest of the spec fixes."""
    model = tree["model"] if isinstance(tree.get("model"), dict) else {}
    lora = tree.get("lora", {} if is_adapted(tree) else None)
    space: dict[str, Any] = {}
    if isinstance(lora, dict) and not model.get("adapter"):
        space["lora.r"] = list(_RANKS)
        if lora.get("alpha_ratio") is None and "lora.alpha_ratio" not in (tree["sweep"].get("space") or {}):
            space["lora.alpha"] = list(_ALPHAS)
    factor = written_task(tree).lr_scale
    usual = _FULL_RATES if lora is None and not is_new(tree) else _ADAPTER_RATES
    rates = [float(f"{rate * factor:.3g}") for rate in usual]
    space["train.lr"] = rates if tree["sweep"].get("search") == "grid" else {"log": [rates[0], rates[-1]]}
    return space


def written_domain(domain: Any) -> list[Any] | dict[str, list[Any]]:
    """A domain such as `tune.loguniform(1e-4, 1e-2)`, as a spec file would have it."""
    match type(domain).__name__, str(domain.get_sampler()):
        case "Categorical", "Uniform":
            return list(domain.categories)
        case "Float", "Uniform":
            return {"uniform": [domain.lower, domain.upper]}
        case "Float", "LogUniform":
            return {"log": [domain.lower, domain.upper]}
        case "Integer", "Uniform":
            return {"int": [domain.lower, domain.upper - 1]}  # Tune leaves the upper end out
    raise InputError(
        "sweep.space: of Ray Tune's domains, only choice, grid_search, uniform, loguniform and randint "
        "can be searched. Use one of those, or a list."
    )
