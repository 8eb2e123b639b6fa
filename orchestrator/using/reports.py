"""What `evaluate`, `benchmark` and `export` find. `to_dict()` is what each command's `--json` prints."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Interval:
    """A value with its 95% interval, which needs two distinct prompts or more."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Score:
    """`change` is tuned minus base, row by row. A model that stands alone has no base."""

    tuned: Interval
    base: Interval | None
    change: Interval | None


@dataclass(frozen=True)
class Rows:
    """What was scored."""

    source: str | None  # a file, or None for the run's held-out rows
    rows: int
    tokens: int  # that are predicted
    dropped: dict[str, int]  # by reason
    truncated: int
    unused: int  # beyond the sample


class _Report:
    def to_dict(self: Any) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        from orchestrator.terminal.reports import as_text

        return as_text(self)


@dataclass(frozen=True, repr=False)
class Evaluation(_Report):
    name: str
    data: Rows
    scores: dict[str, Score]  # eval_loss, perplexity, and each task metric


@dataclass(frozen=True, repr=False)
class Benchmark(_Report):
    """What was not measured is None."""

    name: str
    device: str
    dtype: str
    batch_size: int
    length: int
    perplexity: float | None = None
    loss: float | None = None
    data: Rows | None = None
    training_tokens_per_second: float | None = None
    generation_tokens_per_second: float | None = None
    training_peak_bytes: int | None = None
    generation_peak_bytes: int | None = None


@dataclass(frozen=True, repr=False)
class Export(_Report):
    """The losses are measured where the export differs in precision from what was trained."""

    path: str
    kind: str  # adapter or model
    bytes: int
    logit_difference: float  # the largest, between the reloaded files and the weights that were written
    loss_as_trained: float | None = None
    loss_as_exported: float | None = None
    loss_rows: int = 0
