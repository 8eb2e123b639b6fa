"""What the driver and a group of workers say to each other."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from workers.data.shards import Split
from workers.errors import OrchestratorError
from workers.secrets import WorkerEnv
from workers.sections import LOSS, Params
from workers.spec import Spec
from workers.storage import Folder

# A line of metrics.jsonl: step, loss, lr, grad_norm, tokens, seconds, and any scores that were measured.
StepRecord = dict[str, Any]

# What a trial does after a step. To stop is to checkpoint and leave; to wrap up is to evaluate first.
StepCommand = Literal["continue", "stop", "wrap up"]


@dataclass(frozen=True)
class WorkerJob:
    """All that a group needs for every task of a run."""

    spec: Spec  # with model.revision pinned to a commit
    trials: Folder
    train: Split
    eval: Split
    longest: int  # tokens in the longest sequence
    use_gpu: bool
    threads: int
    base: str  # equal for jobs that can share one loaded base model
    worker_env: WorkerEnv = field(default_factory=WorkerEnv)

    @property
    def awaits_data(self) -> bool:
        """A group may start on such a job, and load the model while the data is prepared."""
        return not self.train.rows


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
class GenerateSamples:
    """Answer a few held-out prompts with the weights in a folder, or with the starting model."""

    params: Params
    weights: str | None


WorkItem = Baseline | Segment | GenerateSamples


def work_key(item: WorkItem) -> str:
    """Equal for equal tasks. Doing a task twice gives the same outcome as doing it once."""
    return type(item).__name__ + json.dumps(vars(item), sort_keys=True)


@dataclass(frozen=True)
class WorkResult:
    scores: dict[str, float | None] = field(default_factory=dict)  # of a Baseline
    history: list[StepRecord] = field(default_factory=list)  # of a Segment: the trial's, from step 1
    samples: list[dict[str, str]] = field(default_factory=list)  # of an Answer
    error: OrchestratorError | None = None  # this task failed
    abandoned: bool = False  # the run is ending, and the task is still to be done


@dataclass(frozen=True)
class MicroBatchLimits:
    """How much a rank computes at once."""

    target_tokens: int  # tokens in a micro-batch
    max_tokens: int  # tokens in one that spares a long common start
    activation_checkpointing: bool  # activation checkpointing
    can_checkpoint: bool

    def within(self, tokens: int) -> "MicroBatchLimits":
        return replace(
            self, target_tokens=min(self.target_tokens, tokens), max_tokens=min(self.max_tokens, tokens)
        )

    def change_from(self, before: "MicroBatchLimits") -> str:
        if self.activation_checkpointing != before.activation_checkpointing:
            return "Out of memory. Going on with activation checkpointing."
        tokens = self.max_tokens if self.max_tokens < before.max_tokens else self.target_tokens
        return f"Out of memory. Going on with micro-batches of at most {tokens:,} tokens."


class RestartSmaller(Exception):
    """A rank ran out of memory where the others wait for it, so the whole group must start again."""

    def __init__(self, limits: MicroBatchLimits, change: str) -> None:
        super().__init__(limits, change)
        self.limits, self.change = limits, change


class Channel(Protocol):
    """A group's line to the driver. Only rank 0 reports."""

    def note(self, text: str) -> None:
        """Tells the user something."""

    def report(self, trial: str, record: StepRecord) -> StepCommand:
        """Passes on a finished step."""


def has_diverged(record: StepRecord) -> bool:
    """A number that was not finite is recorded as None, since JSON has no NaN."""
    return None in record.values()


def kept_record(history: list[StepRecord], spec: Spec) -> StepRecord | None:
    """The evaluation whose weights and scores a trial keeps; None if there is none yet."""
    scored = [record for record in history if record.get(LOSS) is not None]
    if not scored:
        return None
    return min(scored, key=spec.goal.cost) if spec.train.select == "best" else scored[-1]
