"""What `generate --output` wrote."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.inference.reports.base import Report
from orchestrator.reporting.console import short_path
from orchestrator.text import counted


@dataclass(frozen=True, repr=False)
class Answers(Report):
    """The file that was written. Each of its `rows` is answered, has an empty prompt, or was skipped."""

    path: str
    rows: int
    answered: int
    empty: int
    skipped: int  # since the model cannot take their prompts
    resumed: int  # rows that an interrupted command had done
    prompt_columns: list[str]  # that the model was shown
    answer_column: str
    confidence_column: str | None
    notes: list[str]

    def _lines(self) -> list[str]:
        added = " and ".join(f'"{name}"' for name in (self.answer_column, self.confidence_column) if name)
        line = f"Wrote {counted(self.rows, 'row')} to {short_path(Path(self.path))}, with {added} added."
        if unanswered := self.rows - self.answered:
            line += f" {unanswered:,} of them {'has' if unanswered == 1 else 'have'} no answer."
        return [*self.notes, line]
