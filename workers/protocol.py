"""What the driver and a group of workers say to each other."""

import json
from dataclasses import dataclass, field
from typing import Any, Protocol

from workers.data.shards import Split
from workers.errors import OrchestratorError
from workers.spec import Params, Spec
from workers.storage import Folder

# A line of metrics.jsonl: step, loss, lr, grad_norm, tokens, seconds, and eval_loss where measured.
StepRecord = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """All that a group needs for every task of a run."""

    spec: Spec  # with model.revision pinned to a commit
    trials: Folder
    train: Split
    eval: Split
    longest: int  # tokens in the longest sequence
    use_gpu: bool
    threads: int


@dataclass(frozen=True)
class Baseline:
    """Evaluate the model that every trial starts from."""


@dataclass(frozen=True)
class Segment:
    """Take a trial from its checkpoint to step `until`, evaluate, and checkpoint."""

    trial: str
    params: Params
    until: int


@dataclass(frozen=True)
class Answer:
    """Answer a few held-out prompts with the weights in a folder, or with the starting model."""

    params: Params
    weights: str | None


Task = Baseline | Segment | Answer


def task_key(task: Task) -> str:
    """Equal for equal tasks. Doing a task twice gives the same outcome as doing it once."""
    return type(task).__name__ + json.dumps(vars(task), sort_keys=True)


@dataclass(frozen=True)
class Outcome:
    eval_loss: float | None = None  # of a Baseline
    history: list[StepRecord] = field(default_factory=list)  # of a Segment: the trial's, from step 1
    samples: list[dict[str, str]] = field(default_factory=list)  # of an Answer
    error: OrchestratorError | None = None  # this task failed
    abandoned: bool = False  # the run is ending, and the task is still to be done


class Channel(Protocol):
    """A group's line to the driver. Only rank 0 uses it."""

    def note(self, text: str) -> None:
        """Tells the user something."""

    def report(self, trial: str, record: StepRecord) -> bool:
        """Passes on a finished step. True asks the group to checkpoint and stop."""


def has_diverged(record: StepRecord) -> bool:
    """A number that was not finite is recorded as None, since JSON has no NaN."""
    return None in record.values()


def kept_record(history: list[StepRecord], select: str) -> StepRecord | None:
    """The evaluation whose weights and score a trial keeps; None if there is none yet."""
    scored = [record for record in history if record.get("eval_loss") is not None]
    if not scored:
        return None
    return min(scored, key=lambda record: record["eval_loss"]) if select == "best" else scored[-1]
