"""What `evaluate` finds."""

from dataclasses import dataclass, field

from orchestrator.inference.reports.base import (
    Interval,
    Report,
    Rows,
    aligned,
    describe_rows,
    format_interval,
    has_span,
    left_out_lines,
    written_lines,
)
from orchestrator.reporting.classes import Classification
from orchestrator.reporting.few_rows import NO_INTERVALS
from orchestrator.reporting.formatting import score_label


@dataclass(frozen=True)
class Score:
    """`change` is tuned minus base, row by row. A whole model without its run has no base."""

    tuned: Interval
    base: Interval | None
    change: Interval | None
    start: Interval | None = None  # of `model.adapter`, if the run began from one
    change_from_start: Interval | None = None


@dataclass(frozen=True, repr=False)
class Evaluation(Report):
    name: str
    data: Rows
    scores: dict[str, Score]  # eval_loss, perplexity, and each task metric
    missing_start: str | None = None  # the adapter that the run began from, if it is gone or has changed
    classification: Classification | None = None  # of a tuned classifier
    notes: list[str] = field(default_factory=list)  # on labels that it lacks, and on `eval.sets`
    output: str | None = None  # the file that has each row

    def _lines(self) -> list[str]:
        has_base = all(score.base for score in self.scores.values())
        table = [["", "base", "tuned", "change"] if has_base else ["", "score"]]
        if any(score.start for score in self.scores.values()):
            table = [["", "base", "start", "tuned", "change from base", "change from start"]]
        for name, score in self.scores.items():
            cells = [format_interval(value) for value in (score.base, score.start, score.tuned)]
            cells += [format_interval(change, "+") for change in (score.change, score.change_from_start)]
            table.append([score_label(name), *filter(None, cells)])
        shown = [score.tuned for score in self.scores.values() if has_span(score.tuned)]
        note = "In brackets are 95% intervals." if shown else NO_INTERVALS
        if shown and has_base:
            note += " A change whose interval includes 0 may be noise."
        if any(tuned.low == tuned.value == tuned.high for tuned in shown):
            note += "\nAn interval of no width means that these rows all scored alike. Other rows may not."
        heading = [f"{self.name}, on {describe_rows(self.data)}", *left_out_lines(self.data)]
        if self.missing_start:
            cause = f"The run began from {self.missing_start}, which is gone or has changed"
            heading.append(f"{cause}. So `start` is missing, and all is measured against the base.")
        details = []
        for title, rows in self.classification.tables().items() if self.classification else ():
            details += [title, *aligned([[" ".join(cell.split()) for cell in row] for row in rows]), ""]
        # The scores come last, where a long list of classes leaves them on the screen.
        return [
            *heading,
            "",
            *details,
            *aligned(table),
            "",
            note,
            *self.notes,
            *written_lines(self.output, self.data.rows),
        ]
