"""What the driver and a group of workers say to each other."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from workers.contract.schedule import Schedule
from workers.data.shards import Split
from workers.errors import OrchestratorError
from workers.secrets import WorkerEnv
from workers.sections import LOSS, Params
from workers.spec import Spec
from workers.storage import Folder

# A line of metrics.jsonl: step, loss, lr, grad_norm, tokens, seconds, and any scores that were measured.
StepRecord = dict[str, Any]
Steps = dict[str, list[StepRecord]]  # by trial

# What a trial does after a step. To stop is to checkpoint and leave; to wrap up is to evaluate first.
StepCommand = Literal["continue", "stop", "wrap up"]


@dataclass(frozen=True)
class WorkerJob:
    """All that a group needs for every work item of a run."""

    spec: Spec  # with model.revision pinned to a commit
    trials: Folder
    train: Split  # has no rows while the data is being prepared; a group may load the model meanwhile
    eval: Split
    longest: int  # tokens in the longest sequence
    use_gpu: bool
    threads: int
    base: str  # equal for jobs that can share one loaded base model
    worker_env: WorkerEnv = field(default_factory=WorkerEnv)
    labels: tuple[str, ...] = ()  # of a classifier


@dataclass(frozen=True)
class Baseline:
    """A work item: evaluate the model that every trial starts from, or its base without `model.adapter`."""

    without_adapter: bool = False


@dataclass(frozen=True)
class Segment:
    """A work item: train a trial from its checkpoint to step `until`, evaluate, and checkpoint."""

    trial: str
    params: Params
    until: int
    schedule: Schedule | None = None  # by default the one that the spec begins with


@dataclass(frozen=True)
class GenerateSamples:
    """A work item: complete a few held-out prompts with the weights in a folder, or else untrained."""

    params: Params
    weights: str | None


WorkItem = Baseline | Segment | GenerateSamples


@dataclass(frozen=True)
class WorkResult:
    scores: dict[str, float | None] = field(default_factory=dict)  # of a Baseline
    history: list[StepRecord] = field(default_factory=list)  # of a Segment: the trial's, from step 1
    samples: list[dict[str, str]] = field(default_factory=list)  # of a GenerateSamples
    error: OrchestratorError | None = None  # why this item failed
    abandoned: bool = False  # the run is ending, and the item is still to be done


@dataclass(frozen=True)
class MicroBatchLimits:
    """The size of a rank's micro-batches, and in how many layers it checkpoints activations."""

    target_tokens: int  # tokens in a micro-batch
    max_tokens: int  # tokens in one whose sequences have a long shared prefix
    checkpointed_layers: int
    max_checkpointed_layers: int  # all of the model's, or 0 if it must not be checkpointed
    generation_bytes: int = 2**50  # of a batch under ZeRO-3, lowered when one runs out of memory

    def within(self, tokens: int) -> "MicroBatchLimits":
        target, most = min(self.target_tokens, tokens), min(self.max_tokens, tokens)
        return replace(self, target_tokens=target, max_tokens=most)

    def describe_checkpointing(self) -> str:
        count, layers = self.checkpointed_layers, self.max_checkpointed_layers
        return "activation checkpointing" + (f" in {count} of {layers} layers" if count < layers else "")

    def change_from(self, before: "MicroBatchLimits") -> str:
        changes = []
        if self.max_tokens < before.max_tokens:
            changes.append(f"micro-batches of at most {self.max_tokens:,} tokens")
        elif self.target_tokens < before.target_tokens:
            changes.append(f"micro-batches of at most {self.target_tokens:,} tokens")
        if self.checkpointed_layers > before.checkpointed_layers:
            changes.append(self.describe_checkpointing())
        if self.generation_bytes < before.generation_bytes:
            changes.append("smaller batches in generation")
        return f"Out of memory. Going on with {', and '.join(changes) or 'smaller micro-batches'}."


class RestartSmaller(Exception):
    """A rank ran out of memory where the others wait for it, so the whole group must start again."""

    def __init__(self, limits: MicroBatchLimits, change: str) -> None:
        super().__init__(limits, change)
        self.limits, self.change = limits, change


class Abandoned(Exception):
    """The run is stopping, and a metric that the ranks were waiting for has not returned."""


class Channel(Protocol):
    """A group's connection to the driver. Only rank 0 reports."""

    def note(self, text: str) -> None:
        """Tells the user something."""

    def report(self, trial: str, record: StepRecord) -> StepCommand:
        """Reports a finished step, and returns what the trial is to do next."""

    def waiting_for(self, what: str | None) -> StepCommand:
        """Says whose code the group is in, or with None that it has left it. Returns what to do."""


def has_diverged(record: StepRecord) -> bool:
    """Whether a number of the step was not finite. Those are recorded as None, since JSON has no NaN."""
    return None in record.values()


def kept_record(history: list[StepRecord], spec: Spec) -> StepRecord | None:
    """Finds the evaluation whose weights and scores a trial keeps; None if there is none yet."""
    scored = [record for record in history if record.get(LOSS) is not None]
    if not scored:
        return None
    return min(scored, key=spec.goal.cost) if spec.train.select == "best" else scored[-1]
