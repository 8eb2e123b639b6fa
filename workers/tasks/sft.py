"""Supervised fine-tuning, optionally with token weights and self-critical training."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from workers.data.formats.dataset_type import SUPERVISED
from workers.sections.base import Fraction, NonNegative, Positive, Section
from workers.sections.evaluation import Rewards, Sampling
from workers.tasks.base import Faults, TaskDefinition, check_rewards


class TokenWeights(Section):
    numeric: Positive = 3.0
    structural: Positive = 2.0
    other: Positive = 1.0


class SelfCritical(Section):
    weight: Annotated[float, Field(ge=0, le=1)] = 0.3


class SFTKeys(Section):
    label_smoothing: Fraction = 0.0
    focal_gamma: NonNegative = 0.0
    token_weights: TokenWeights | None = None
    self_critical: SelfCritical | None = None
    rewards: Rewards = Field(default=[])
    generation: Sampling | None = None


def _defaults(written: Mapping[str, Any]) -> dict[str, Any]:
    return {} if written.get("self_critical") is None else {"generation": {}}


def _check_keys(keys: SFTKeys) -> Faults:
    if keys.self_critical:
        yield from check_rewards(keys.rewards)
        if keys.self_critical.weight == 1 and (
            keys.label_smoothing or keys.focal_gamma or keys.token_weights
        ):
            yield (
                "objective.self_critical.weight",
                "is 1, which leaves no likelihood to smooth or weigh. Lower it",
            )
    elif keys.rewards or keys.generation:
        key = "objective.rewards" if keys.rewards else "objective.generation"
        yield key, "has no use without objective.self_critical. Set that, or remove this"


SFT = TaskDefinition("sft", SUPERVISED, "sft", SFTKeys, _defaults, _check_keys)
