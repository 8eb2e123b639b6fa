"""The `objective` section, and what each task takes from it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from workers.spec.evaluation import ACCURACY, REWARD, Rewards
from workers.spec.sections import Count, Fraction, NonNegative, Positive, Section

Task = Literal["sft", "pretrain", "dpo", "grpo"]

# The keys of `objective` that each task reads.
KEYS: dict[str, tuple[str, ...]] = {
    "sft": ("label_smoothing", "focal_gamma", "token_weights", "self_critical", "rewards", "generation"),
    "pretrain": ("label_smoothing", "focal_gamma"),
    "dpo": ("beta",),
    "grpo": ("beta", "num_generations", "rewards", "generation"),
}
GOALS = {"dpo": ACCURACY, "grpo": REWARD}  # what ranks trials, where that is not the loss
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 0.1},
    "grpo": {"beta": 0.0, "num_generations": 8, "generation": {}},
}


class TokenWeights(Section):
    numeric: Positive = 3.0
    structural: Positive = 2.0
    other: Positive = 1.0


class SelfCritical(Section):
    weight: Annotated[float, Field(ge=0, le=1)] = 0.3


class Sampling(Section):
    temperature: Annotated[float, Field(ge=0.001)] = 0.7
    max_new_tokens: Count = 512


class Objective(Section):
    """What a task does not read stays None."""

    label_smoothing: Fraction = 0.0
    focal_gamma: NonNegative = 0.0
    token_weights: TokenWeights | None = None
    self_critical: SelfCritical | None = None
    beta: NonNegative | None = None
    num_generations: Annotated[int, Field(ge=2)] | None = None
    rewards: Rewards = Field(default=[])
    generation: Sampling | None = None


def rate_factor(task: Any, is_new: bool, is_whole: bool) -> float:
    """How a task's usual learning rate compares with that of an adapter in supervised training."""
    if task in ("dpo", "grpo"):
        return 0.01 if is_whole else 0.1
    return 5 if is_new else 1


def with_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    """A spec's keys, with those filled in whose default follows another. Wrong types are left as they are."""
    task, objective = str(tree.get("task", "sft")), tree.get("objective", {})
    tree = ({} if is_adapted(tree) else {"lora": None}) | tree
    if isinstance(objective, dict):
        usual = _DEFAULTS.get(task, {} if objective.get("self_critical") is None else {"generation": {}})
        tree["objective"] = objective | {key: usual[key] for key in usual if objective.get(key) is None}
        if isinstance(sampling := tree["objective"].get("generation"), dict):
            limits = [sampling.get("max_new_tokens", Sampling().max_new_tokens), *_searched_limits(tree)]
            if whole := [limit for limit in limits if type(limit) is int and limit > 0]:
                _set_default(tree, ["eval", "generation", "max_new_tokens"], max(whole))
    rate = 2e-4 * rate_factor(task, is_new(tree), tree.get("lora", {}) is None)
    _set_default(tree, ["train", "lr"], float(f"{rate:.3g}"))
    if task in GOALS and tree.get("sweep") is not None:
        _set_default(tree, ["sweep", "metric"], GOALS[task])
    return tree


def is_new(tree: dict[str, Any]) -> bool:
    return _at(tree, "model", "init") is not None or _at(tree, "vision", "encoder") is not None


def is_adapted(tree: dict[str, Any]) -> bool:
    """Whether the other keys leave `lora` anything to do."""
    encoder, connector, language = (
        _at(tree, "vision", "train", part) for part in ("encoder", "connector", "language")
    )
    return not is_new(tree) and "lora" in (encoder, connector, language or "lora")


def _at(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _searched_limits(tree: dict[str, Any]) -> list[Any]:
    found = _at(tree, "sweep", "space", "objective.generation.max_new_tokens")
    found = found.get("int") if isinstance(found, dict) else found
    return found if isinstance(found, list) else []


def _set_default(tree: dict[str, Any], keys: list[str], value: Any) -> None:
    """In copies of the sections on the way."""
    if len(keys) == 1:
        tree.setdefault(keys[0], value)
    elif isinstance(section := tree.get(keys[0], {}), dict):
        tree[keys[0]] = dict(section)
        _set_default(tree[keys[0]], keys[1:], value)
