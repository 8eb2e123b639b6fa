"""Supervised fine-tuning, optionally with token weights and self-critical training."""

from typing import Annotated

from pydantic import Field

from workers.data.formats.dataset_type import SUPERVISED
from workers.sections import Sweep
from workers.sections.base import Positive, Section
from workers.sections.evaluation import Rewards, Sampling
from workers.tasks.base import Faults, TaskDefinition, check_rewards
from workers.tasks.pretrain import PretrainKeys


class TokenWeights(Section):
    numeric: Positive = 3.0
    structural: Positive = 2.0
    other: Positive = 1.0


class SelfCritical(Section):
    weight: Annotated[float, Field(ge=0, le=1)] = 0.3


class SFTLossKeys(PretrainKeys):
    token_weights: TokenWeights | None = None
    self_critical: SelfCritical | None = None


class SFTKeys(SFTLossKeys):
    rewards: Rewards = Field(default=[])
    generation: Sampling | None = None


def _check_keys(keys: SFTKeys, sweep: Sweep | None) -> Faults:
    weight_key = "objective.self_critical.weight"
    if keys.self_critical:
        yield from check_rewards(keys.rewards, logged=("nll", "answer_tokens", "greedy_reward"))
        changes_likelihood = keys.label_smoothing or keys.focal_gamma or keys.token_weights
        if keys.self_critical.weight == 1 and changes_likelihood:
            yield weight_key, "is 1, which leaves no likelihood to smooth or weigh. Lower it"
    elif keys.rewards or keys.generation:
        key = "objective.rewards" if keys.rewards else "objective.generation"
        yield key, "has no use without objective.self_critical. Set that, or remove this"
    elif sweep and weight_key in sweep.space:
        yield f"sweep.space.{weight_key}", "cannot be searched while objective.self_critical is off. Set that"


SFT = TaskDefinition(
    name="sft",
    dataset_type=SUPERVISED,
    loss_module="sft",
    keys=SFTKeys,
    defaults=lambda written: {} if written.get("self_critical") is None else {"generation": {}},
    check_keys=_check_keys,
)
