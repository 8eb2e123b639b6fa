"""What `evaluate`, `benchmark` and `export` find. `to_dict()` is what each command's `--json` prints."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator import text
from orchestrator.reporting.console import short_path
from orchestrator.text import counted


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


def as_text(report: object) -> str:
    match report:
        case Evaluation():
            lines = _evaluation(report)
        case Benchmark():
            lines = _benchmark(report)
        case Export():
            lines = _export(report)
    return text.printable("\n".join(lines))


def _evaluation(found: Evaluation) -> list[str]:
    compared = all(score.base for score in found.scores.values())
    table = [["", *(["base", "tuned", "change"] if compared else ["score"])]]
    for name, score in found.scores.items():
        cells = [_interval(score.base), _interval(score.tuned), _interval(score.change, "+")]
        table.append([text.heading(name), *filter(None, cells)])
    note = "In brackets are 95% intervals." + " A change whose interval includes 0 may be noise." * compared
    if next(iter(found.scores.values())).tuned.low is None:
        note = "Intervals need two distinct prompts or more."
    return [f"{found.name}, on {_rows(found.data)}", *_left_out(found.data), "", *_aligned(table), "", note]


def _interval(found: Interval | None, sign: str = "") -> str:
    if found is None:
        return ""
    form = sign + (".4f" if abs(found.value) < 10 else ",.1f" if abs(found.value) < 1e6 else ".2e")
    span = "" if found.low is None else f" ({found.low:{form}} to {found.high:{form}})"
    return f"{found.value:{form}}{span}"


def _benchmark(found: Benchmark) -> list[str]:
    table = []
    if found.perplexity and found.data:
        table.append(["perplexity", f"{found.perplexity:,.4f} on {_rows(found.data)}"])
    for name in ("training", "generation"):
        if speed := getattr(found, f"{name}_tokens_per_second"):
            table.append([name, f"{speed:,.0f} tokens/s"])
    for name in ("training", "generation"):
        if peak := getattr(found, f"{name}_peak_bytes"):
            table.append([f"peak memory, {name}", f"{peak / 1e9:,.2f} GB"])
    title = f"{found.name}, in {found.dtype} on {found.device}"
    title += f": batches of {found.batch_size:,} × {found.length:,} tokens" * (len(table) > bool(found.data))
    notes = (
        _left_out(found.data)
        if found.data
        else ["For the perplexity, name a file with --data."] * (len(table) == 4)
    )
    return [title, "", *_aligned(table), *[""] * bool(notes), *notes]


def _export(found: Export) -> list[str]:
    lines = [
        f"Wrote the {found.kind} to {short_path(Path(found.path))} ({found.bytes / 1e6:,.1f} MB).",
        f"Loaded again, it gives the same logits, within {found.logit_difference:.1g}.",
    ]
    before, after = found.loss_as_trained, found.loss_as_exported
    if before is not None and after is not None:
        lines.append(
            f"The precision has changed. On {counted(found.loss_rows, 'held-out row')}, the loss is "
            f"{before:.4f} as trained and {after:.4f} as exported ({after - before:+.4f})."
        )
    return lines


def _rows(data: Rows) -> str:
    rows = (
        f"{counted(data.rows, 'row')} of {data.source}" if data.source else counted(data.rows, "held-out row")
    )
    return rows + f" ({counted(data.tokens, 'predicted token')})" * bool(data.tokens)


def _left_out(data: Rows) -> list[str]:
    lines = [f"Dropped {counted(count, 'row')} ({reason})." for reason, count in data.dropped.items()]
    lines += [f"Truncated {counted(data.truncated, 'row')} to the length limit."] * bool(data.truncated)
    return lines + [f"The sample leaves out {counted(data.unused, 'row')}."] * bool(data.unused)


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
