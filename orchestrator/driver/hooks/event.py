"""How a run ended, as hooks report it."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from orchestrator.reporting.formatting import scores_line
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.run_folder.result import Trial, scores_of
from workers.errors import OrchestratorError, first_line


@dataclass(frozen=True)
class Event:
    name: str
    status: str  # finished, failed or interrupted
    path: str | None
    best: Trial | None = None
    error: str | None = None
    is_new: bool = True  # False for a run that had finished before

    @classmethod
    def of(cls, name: str, path: str | None, outcome: Run | BaseException, is_new: bool) -> Self:
        if isinstance(outcome, Run):
            return cls(name, outcome.status, path, outcome.best, None, is_new)
        if isinstance(outcome, Cancelled | KeyboardInterrupt | SystemExit):
            return cls(name, "interrupted", path)
        ours = isinstance(outcome, OrchestratorError)
        error = str(outcome) if ours else f"{type(outcome).__name__}: {first_line(outcome)}"
        return cls(name, "failed", path, error=error)

    @property
    def headline(self) -> str:
        if self.best and self.best.eval_loss is not None:
            return f"{self.name} finished: {scores_line(scores_of(self.best))}."
        return f"{self.name} {'was interrupted' if self.status == 'interrupted' else self.status}."

    @property
    def text(self) -> str:
        location = f"It is in {self.path}." if self.path else ""
        return f"{self.headline} {self.error or location}".strip()

    def to_dict(self) -> dict[str, Any]:
        facts = {"format": 1, "name": self.name, "status": self.status, "path": self.path}
        facts |= {"error": self.error, "best": asdict(self.best) if self.best else None}
        # Slack shows `text`, and Discord shows `content`, up to this length.
        return facts | {"text": self.text, "content": self.text[:2000]}
