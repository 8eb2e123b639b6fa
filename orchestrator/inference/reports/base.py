"""The parts that reports share: intervals, counts of rows, and tables of text."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.text import counted, printable

_FORMATS = ((10, ".4f"), (1e6, ",.1f"))  # for a score below each bound


@dataclass(frozen=True)
class Interval:
    """A value with its 95% interval, which needs two distinct prompts or more."""

    value: float
    low: float | None
    high: float | None


class RoughInterval(Interval):
    """One from too few prompts to mean anything. Text has only its value."""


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


class Report(ABC):
    def to_dict(self: Any) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    @abstractmethod
    def _lines(self) -> list[str]: ...


def format_interval(interval: Interval | None, sign: str = "") -> str:
    if interval is None:
        return ""
    form = sign + next((form for bound, form in _FORMATS if abs(interval.value) < bound), ".2e")
    span = f" ({interval.low:{form}} to {interval.high:{form}})" if has_span(interval) else ""
    return f"{interval.value:{form}}{span}"


def has_span(interval: Interval) -> bool:
    return interval.low is not None and not isinstance(interval, RoughInterval)


def describe_rows(data: Rows) -> str:
    count = data.rows
    rows = f"{counted(count, 'row')} of {data.source}" if data.source else counted(count, "held-out row")
    return f"{rows} ({counted(data.tokens, 'predicted token')})" if data.tokens else rows


def left_out_lines(data: Rows) -> list[str]:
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


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def written_lines(output: str | None, rows: int) -> list[str]:
    return [f"Wrote {counted(rows, 'row')} to {output}."] if output else []
