"""The fields that define a task. Code elsewhere reads these, and never compares a task's name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workers.data.formats.dataset_type import DatasetType
from workers.sections import LOSS, Reward, Sweep
from workers.sections.base import Section

Faults = Iterator[tuple[str, str]]  # a dotted spec key, and what is wrong with its value


@dataclass(frozen=True, kw_only=True)
class TaskDefinition:
    """Everything about a task but its loss. A new one needs only the first four fields."""

    name: str
    dataset_type: DatasetType  # its columns, and how a row is encoded
    loss_module: str  # the module of `workers.objectives` whose `build` makes its loss
    keys: type[Section]  # its keys in the spec's `objective` section

    defaults: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {}  # given the section as written
    check_keys: Callable[[Any, Sweep | None], Faults] = lambda *_: iter(())  # given the validated sections

    max_lr: float = 1e-3  # that `train.lr: auto` gives an adapter in a short run
    max_epochs: float = 8  # of `train.epochs: auto`
    lr_scale: float = 1  # of the default space's learning rates
    needs_trained_model: bool = False  # so it refuses to start from random weights
    precomputes_reference: bool = False  # the reference model's logprobs of the data, once for all trials

    scores: tuple[str, ...] = ()  # that evaluation reports beside the loss, the rewards and `eval.metrics`
    goal: str = LOSS  # the score that ranks trials by default
    tie_breaker: str | None = None  # a score to maximise when the goal ties, in place of the loss

    preview_note: str | None = None  # printed by `orchestrator preview`

    @property
    def has_eval_loss(self) -> bool:
        """Whether `eval_loss` is a real loss. For prompts alone, it is the negated reward."""
        return not self.dataset_type.is_prompt_only


def check_rewards(rewards: list[Reward], logged: tuple[str, ...]) -> Faults:
    """Checks `objective.rewards`. Each is logged as train_<name>, as are the task's own `logged` values."""
    key = "objective.rewards"
    if not rewards:
        yield key, "is needed to score rollouts. List one, such as [exact_match]"
    elif not any(reward.weight for reward in rewards):
        yield key, "all have the weight 0, so nothing is learned from them. Raise one"
    elif taken := [reward.name for reward in rewards if reward.name in logged]:
        yield key, f"has {taken[0]}, a name that this objective logs. Give it another with name:"
