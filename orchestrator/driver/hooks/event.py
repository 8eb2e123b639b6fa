"""How a run ended, as hooks tell it."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from orchestrator.reporting.formatting import scores_line
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.run_folder.result import scores_of
from workers.errors import OrchestratorError, first_line


@dataclass(frozen=True)
class Event:
    name: str
    status: str  # finished, failed or interrupted
    path: str | None
    run: Run | None = None
    error: str | None = None
    is_new: bool = True  # not so for a run that had finished before

    @classmethod
    def of(cls, name: str, path: str | None, ending: Run | BaseException, is_new: bool) -> Self:
        if isinstance(ending, Run):
            return cls(name, ending.status, path, ending, None, is_new)
        if isinstance(ending, Cancelled | KeyboardInterrupt | SystemExit):
            return cls(name, "interrupted", path)
        ours = isinstance(ending, OrchestratorError)
        error = str(ending) if ours else f"{type(ending).__name__}: {first_line(ending)}"
        return cls(name, "failed", path, error=error)

    @property
    def headline(self) -> str:
        best = self.run and self.run.best
        if best and best.eval_loss is not None:
            return f"{self.name} finished: {scores_line(scores_of(best))}."
        return f"{self.name} {'was ' * (self.status == 'interrupted')}{self.status}."

    @property
    def text(self) -> str:
        return f"{self.headline} {self.error or (f'It is in {self.path}.' if self.path else '')}".strip()

    def to_dict(self) -> dict[str, Any]:
        best = self.run and self.run.best
        facts = {"format": 1, "name": self.name, "status": self.status, "path": self.path}
        facts |= {"error": self.error, "best": asdict(best) if best else None}
        # Slack shows the one, and Discord the other, up to this length.
        return facts | {"text": self.text, "content": self.text[:2000]}
