"""What `compare_runs` finds."""

import json
from dataclasses import dataclass, field
from typing import Any

from orchestrator.inference.reports.base import (
    Interval,
    Report,
    aligned,
    format_interval,
    has_span,
    written_lines,
)
from orchestrator.reporting.formatting import format_score, score_label
from orchestrator.text import counted

_EXAMPLES = 3  # in each direction
_TEXT_WIDTH, _VALUE_WIDTH = 100, 48


@dataclass(frozen=True)
class ComparedRows:
    source: str | None  # a file, or None for the runs' held-out rows
    rows: int  # that were scored
    trained_on: int = 0  # left out, since either model was trained on their prompts
    trained_on_by: dict[str, int] = field(default_factory=lambda: {"a": 0, "b": 0})
    dropped: dict[str, int] = field(default_factory=dict)  # by reason, for either model
    first_drop: str | None = None  # its place and cause
    unused: int = 0  # beyond the sample


@dataclass(frozen=True)
class PairedScore:
    a: Interval
    b: Interval
    difference: Interval  # B minus A, row by row


@dataclass(frozen=True)
class Verdict:
    result: str  # a, b, tied, or undecided if the rows are too few
    metric: str  # the score that decides
    mode: str  # min or max
    text: str


@dataclass(frozen=True)
class Changes:
    """The rows whose score or answer changed, by the size of the change, as `--output` writes them."""

    column: str  # the score of a row that they are judged by, after `a_` and `b_`
    a_better: int
    b_better: int
    same: int
    answers: int | None  # how many differ, if the rows have any
    rows: list[dict[str, Any]]


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    a: str
    b: str
    data: ComparedRows
    scores: dict[str, PairedScore]
    verdict: Verdict
    settings: dict[str, dict[str, Any]]  # that differ, each with its value for `a` and for `b`
    changes: Changes
    notes: list[str]
    output: str | None = None

    def score_table(self) -> list[list[str]]:
        scores = [["", "A", "B", "B minus A"]]
        for name, score in self.scores.items():
            cells = [
                format_interval(score.a),
                format_interval(score.b),
                format_interval(score.difference, "+"),
            ]
            scores.append([score_label(name), *cells])
        return scores

    def interval_lines(self) -> list[str]:
        return ["In brackets are 95% intervals."] if has_span(self.scores[self.verdict.metric].a) else []

    def _lines(self) -> list[str]:
        parts = [
            [f"A: {self.a}", f"B: {self.b}", *self.row_lines(), *self.notes],
            self._setting_lines(),
            self._change_lines(),
            [*aligned(self.score_table()), *self.interval_lines()],
            [self.verdict.text, *written_lines(self.output, self.data.rows)],
        ]
        return "\n\n".join("\n".join(part) for part in parts).split("\n")

    def row_lines(self) -> list[str]:
        data = self.data
        rows = (
            f"{counted(data.rows, 'row')} of {data.source}"
            if data.source
            else counted(data.rows, "held-out row")
        )
        lines = [f"Compared on {rows}."]
        if data.trained_on:
            by = ", ".join(f"{side.upper()} on {count:,}" for side, count in data.trained_on_by.items())
            lines.append(f"Left out {counted(data.trained_on, 'row')} that either was trained on ({by}).")
        lines += [f"Dropped {counted(count, 'row')} ({reason})." for reason, count in data.dropped.items()]
        if data.first_drop:
            lines.append(f"The first is {data.first_drop}.")
        if data.unused:
            lines.append(f"The sample leaves out {counted(data.unused, 'row')}.")
        return lines

    def _setting_lines(self) -> list[str]:
        if not self.settings:
            return ["No known setting differs."]
        table = [[key, *_values(values["a"], values["b"])] for key, values in self.settings.items()]
        return aligned([["Settings that differ", "A", "B"], *table])

    def _change_lines(self) -> list[str]:
        changes = self.changes
        better = f"A is better on {changes.a_better:,}, B on {changes.b_better:,}"
        lines = [f"Rows, by {changes.column}: {better}, and neither on {changes.same:,}."]
        if changes.answers is not None:
            lines[0] += f" The answers differ on {changes.answers:,}."
        for side in "AB":
            for row in [row for row in changes.rows if row["better"] == side][:_EXAMPLES]:
                lines += [
                    "",
                    f"{side} is better on {row.get('place') or 'a row'}:",
                    *_example(row, changes.column),
                ]
        return lines


def _example(row: dict[str, Any], column: str) -> list[str]:
    texts = ("earlier_messages", "prompt", "text", "reference", "a_reference", "b_reference")
    table = [[f"  {name}", _one_line(row[name])] for name in texts if row.get(name)]
    for side in "ab":
        answer = _one_line(row.get(f"{side}_answer") or "")
        table.append([f"  {side.upper()} ({format_score(row[f'{side}_{column}'])})", answer])
    return aligned(table)


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _TEXT_WIDTH else line[: _TEXT_WIDTH - 1] + "…"


def _values(*values: Any) -> list[str]:
    """Shortens long values to the part where they differ."""
    texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]
    texts = [text.replace("\n", "\\n") for text in texts]
    if max(map(len, texts)) <= _VALUE_WIDTH:
        return texts
    shared = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    starts = [max(0, min(shared - _VALUE_WIDTH // 4, len(text) - _VALUE_WIDTH)) for text in texts]
    return [
        ("…" if start else "")
        + text[start : start + _VALUE_WIDTH]
        + ("…" if text[start + _VALUE_WIDTH :] else "")
        for text, start in zip(texts, starts, strict=True)
    ]
