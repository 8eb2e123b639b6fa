"""The fields that define a task. Code elsewhere reads these, and never compares a task's name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from workers.data.formats.dataset_type import DatasetType
from workers.sections import LOSS
from workers.sections.base import Section

Faults = Iterator[tuple[str, str]]  # a dotted spec key, and what is wrong with its value


@dataclass(frozen=True)
class TaskDefinition:
    name: str
    dataset_type: DatasetType  # its columns, and how a row is encoded
    loss_module: str  # the module of `workers.objectives` that has its loss

    # Its keys in the spec's `objective` section, their defaults given the section as written, and their rules.
    keys: type[Section]
    defaults: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {}
    check_keys: Callable[[Any], Faults] = lambda _: iter(())

    # The default learning rate, as a multiple of supervised LoRA's: for an adapter, and for full weights.
    lr_scale: float = 1
    full_lr_scale: float = 1
    needs_trained_model: bool = False

    scores: tuple[str, ...] = ()  # that evaluation reports beside the loss, the rewards and `eval.metrics`
    goal: str = LOSS  # the score that ranks trials by default
    tie_breaker: str | None = None  # a score to maximise when the goal ties, in place of the loss
    # For a key of `objective`, the scores that it scales. They cannot rank trials that differ in it.
    scaled_scores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # Whether the reference model's log-probabilities of the data are computed once, for all trials.
    precomputes_reference: bool = False
    preview_note: str | None = None

    @property
    def has_eval_loss(self) -> bool:
        """Prompts alone have no likelihood, and their `eval_loss` is the negated reward."""
        return not self.dataset_type.is_prompt_only


def check_rewards(rewards: list[Any]) -> Faults:
    """The rules for `objective.rewards` in a job that samples rollouts."""
    if not rewards:
        yield "objective.rewards", "is needed to score rollouts. List one, such as [exact_match]"
    elif not any(reward.weight for reward in rewards):
        yield "objective.rewards", "all have the weight 0, so nothing is learned from them. Raise one"
