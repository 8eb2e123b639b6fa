"""What `evaluate`, `benchmark` and `export` find. `to_dict()` is what each command's `--json` prints."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.reporting.console import short_path
from orchestrator.reporting.formatting import score_label
from orchestrator.text import counted, printable

_FORMATS = ((10, ".4f"), (1e6, ",.1f"))  # for a score below each bound


@dataclass(frozen=True)
class Interval:
    """A value with its 95% interval, which needs two distinct prompts or more."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Score:
    """`change` is tuned minus base, row by row. A whole model without its run has no base."""

    tuned: Interval
    base: Interval | None
    change: Interval | None
    start: Interval | None = None  # of `model.adapter`, if the run began from one
    change_from_start: Interval | None = None


@dataclass(frozen=True)
class Rows:
    source: str | None  # a file, or None for the run's held-out rows
    rows: int  # that were scored
    tokens: int  # that are predicted
    dropped: dict[str, int]  # by reason
    truncated: int
    unused: int  # beyond the sample
    unscored: int = 0  # by task metrics, since truncation left no whole prompt
    overlap: int = 0  # whose prompts the model is known to have been trained on
    first_overlap: str | None = None  # its place in `source`


class _Report(ABC):
    def to_dict(self: Any) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    @abstractmethod
    def _lines(self) -> list[str]: ...


@dataclass(frozen=True, repr=False)
class Evaluation(_Report):
    name: str
    data: Rows
    scores: dict[str, Score]  # eval_loss, perplexity, and each task metric
    missing_start: str | None = None  # the adapter that the run began from, if it is gone or has changed

    def _lines(self) -> list[str]:
        has_base = all(score.base for score in self.scores.values())
        table = [["", "base", "tuned", "change"] if has_base else ["", "score"]]
        if any(score.start for score in self.scores.values()):
            table = [["", "base", "start", "tuned", "change from base", "change from start"]]
        for name, score in self.scores.items():
            cells = [_interval(value) for value in (score.base, score.start, score.tuned)]
            cells += [_interval(change, "+") for change in (score.change, score.change_from_start)]
            table.append([score_label(name), *filter(None, cells)])
        note = "In brackets are 95% intervals."
        if next(iter(self.scores.values())).tuned.low is None:
            note = "Intervals need two distinct prompts or more."
        elif has_base:
            note += " A change whose interval includes 0 may be noise."
        heading = [f"{self.name}, on {_rows(self.data)}", *_left_out(self.data)]
        if self.missing_start:
            cause = f"The run began from {self.missing_start}, which is gone or has changed"
            heading.append(f"{cause}. So `start` is missing, and all is measured against the base.")
        return [*heading, "", *_aligned(table), "", note]


@dataclass(frozen=True, repr=False)
class Benchmark(_Report):
    """A model's perplexity, throughput and peak memory. What was not measured is None."""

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

    def _lines(self) -> list[str]:
        rates = {"training": self.training_tokens_per_second, "generation": self.generation_tokens_per_second}
        peaks = {"training": self.training_peak_bytes, "generation": self.generation_peak_bytes}
        table = [[name, f"{rate:,.0f} tokens/s"] for name, rate in rates.items() if rate]
        table += [[f"peak memory, {name}", f"{peak / 1e9:,.2f} GB"] for name, peak in peaks.items() if peak]
        title = f"{self.name}, in {self.dtype} on {self.device}"
        if table:
            title += f": batches of {self.batch_size:,} × {self.length:,} tokens"
        notes = []
        if self.data:
            table.insert(0, ["perplexity", f"{self.perplexity:,.4f} on {_rows(self.data)}"])
            notes = _left_out(self.data)
        elif len(table) == len(rates) + len(peaks):
            notes = ["For the perplexity, name a file with --data."]
        return [title, "", *_aligned(table), *(["", *notes] if notes else [])]


@dataclass(frozen=True, repr=False)
class Export(_Report):
    """What was written. The losses are measured where it differs in precision from what was trained."""

    path: str
    kind: str  # adapter or model
    bytes: int
    logit_difference: float  # the largest, between the reloaded files and the weights that were written
    loss_as_trained: float | None = None
    loss_as_exported: float | None = None
    loss_rows: int = 0

    def _lines(self) -> list[str]:
        lines = [
            f"Wrote the {self.kind} to {short_path(Path(self.path))} ({self.bytes / 1e6:,.1f} MB).",
            f"Loaded again, it gives the same logits, within {self.logit_difference:.1g}.",
        ]
        before, after = self.loss_as_trained, self.loss_as_exported
        if before is not None and after is not None:
            lines.append(
                f"The precision has changed. On {counted(self.loss_rows, 'held-out row')}, the loss is "
                f"{before:.4f} as trained and {after:.4f} as exported ({after - before:+.4f})."
            )
        return lines


def _interval(interval: Interval | None, sign: str = "") -> str:
    if interval is None:
        return ""
    form = sign + next((form for bound, form in _FORMATS if abs(interval.value) < bound), ".2e")
    span = "" if interval.low is None else f" ({interval.low:{form}} to {interval.high:{form}})"
    return f"{interval.value:{form}}{span}"


def _rows(data: Rows) -> str:
    count = data.rows
    rows = f"{counted(count, 'row')} of {data.source}" if data.source else counted(count, "held-out row")
    return f"{rows} ({counted(data.tokens, 'predicted token')})" if data.tokens else rows


def _left_out(data: Rows) -> list[str]:
    lines = [f"Dropped {counted(count, 'row')} ({reason})." for reason, count in data.dropped.items()]
    if data.truncated:
        lines.append(f"Truncated {counted(data.truncated, 'row')} to the length limit.")
    if data.unscored:
        lines.append(f"Task metrics leave out {counted(data.unscored, 'row')}, cut before the last reply.")
    if data.overlap:
        first = f", first {data.first_overlap}" if data.first_overlap else ""
        cause = f"the model was trained on the prompts of {data.overlap:,} of these rows{first}"
        lines.append(f"Overlap: {cause}. The scores flatter it.")
    if data.unused:
        lines.append(f"The sample leaves out {counted(data.unused, 'row')}.")
    return lines


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
