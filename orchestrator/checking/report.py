"""What `check` finds."""

from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.results import DataSummary


@dataclass(frozen=True)
class Drop:
    reason: str
    rows: int
    places: list[str]  # the first few
    first: str  # place and cause


@dataclass(frozen=True)
class Lengths:
    """In tokens, of each row's longest sequence before any cut. Overlong rows count too."""

    limit: int
    median: int
    longest: int
    histogram: list[tuple[int, int, int]]  # from, to, rows


@dataclass(frozen=True)
class Tokens:
    """Of one pass over the training rows."""

    total: int
    trained: int
    shared: float  # the share that common starts spare, in a sample of batches


@dataclass(frozen=True)
class Plan:
    """A pair is the least and the most of any trial."""

    trials: int
    steps: tuple[int, int]
    parameters: int  # of the base model
    trainable: tuple[int, int]


@dataclass(frozen=True)
class Estimate:
    """For the dearest trial. There are no times for a device that this machine lacks."""

    device: str
    memory_bytes: int  # of one worker
    training_seconds: float | None
    evaluation_seconds: float | None


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str
    rows: int = 0


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `orchestrator.check`. `error` is why a run would stop, or None if it would not."""

    name: str
    data: DataSummary
    drops: list[Drop]
    notes: list[str]
    lengths: Lengths
    tokens: Tokens
    plan: Plan
    estimate: Estimate
    problems: list[Problem]
    error: str | None

    def to_dict(self) -> dict[str, Any]:
        """What `check --json` prints."""
        found = asdict(self) | {"data": self.data.to_dict()}
        del found["data"]["fingerprint"]
        return found

    def __repr__(self) -> str:
        from orchestrator.terminal.checks import as_text

        return as_text(self)
