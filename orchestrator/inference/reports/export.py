"""What `export` wrote."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.inference.reports.base import Report
from orchestrator.inference.reports.gguf import Gguf
from orchestrator.reporting.console import short_path
from orchestrator.text import counted


@dataclass(frozen=True, repr=False)
class Export(Report):
    """What was written. The losses are measured where it differs in precision from what was trained."""

    path: str
    kind: str  # adapter, model or gguf
    bytes: int
    logit_difference: float  # the largest, between the reloaded files and the weights that were written
    loss_as_trained: float | None = None
    loss_as_exported: float | None = None
    loss_rows: int = 0
    gguf: Gguf | None = None  # then the logits and losses are of the merged model that it was made from

    def _lines(self) -> list[str]:
        if self.gguf:
            return self.gguf.lines(Path(self.path))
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
