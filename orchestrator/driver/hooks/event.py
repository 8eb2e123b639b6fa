"""How a run ended, as hooks report it. An error's message may quote the data, so it is never sent."""

import html
import re
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from orchestrator.reporting.formatting import markdown_text, scores_line
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.run_folder.result import Trial, scores_of
from workers.errors import InputError, OrchestratorError, StoreError, first_line

_CAUSES = {InputError: "Its spec, data or model was refused.", StoreError: "Its storage failed."}
_DISCORD_CHARS = 2000


@dataclass(frozen=True)
class Event:
    name: str
    status: str  # finished, failed or interrupted
    path: str | None
    best: Trial | None = None
    error: BaseException | None = None
    is_new: bool = True  # False for a run that had finished before

    @classmethod
    def of(cls, name: str, path: str | None, outcome: Run | BaseException, is_new: bool) -> Self:
        if isinstance(outcome, Run):
            return cls(name, outcome.status, path, outcome.best, None, is_new)
        if isinstance(outcome, Cancelled | KeyboardInterrupt | SystemExit):
            return cls(name, "interrupted", path)
        return cls(name, "failed", path, error=outcome)

    def for_terminal(self) -> str:
        if self.error is None or isinstance(self.error, OrchestratorError):
            return _joined(self._headline, str(self.error or self._location))
        return f"{self._headline} {type(self.error).__name__}: {first_line(self.error)}"

    def for_discussion(self) -> str:
        """Returns Markdown, with no path, since the Space may be public."""
        return markdown_text(_without_mentions(_joined(self._headline, self._cause)))

    def for_webhook(self) -> dict[str, Any]:
        facts = {"format": 1, "name": self.name, "status": self.status, "path": self.path}
        facts |= {"error": self._cause, "best": asdict(replace(self.best, error=None)) if self.best else None}
        summary = _without_mentions(_joined(self._headline, self._cause, self._location))
        slack = {"text": html.escape(summary, quote=False), "mrkdwn": False}
        content = re.sub(r"[\\`*_~|<>\[\]#]", r"\\\g<0>", summary)[:_DISCORD_CHARS]
        return facts | slack | {"content": content, "allowed_mentions": {"parse": []}}

    @property
    def _headline(self) -> str:
        if self.best and self.best.eval_loss is not None:
            return f"{self.name} finished: {scores_line(scores_of(self.best))}."
        return f"{self.name} {'was interrupted' if self.status == 'interrupted' else self.status}."

    @property
    def _cause(self) -> str | None:
        if self.error is None:
            return None
        causes = (cause for kind, cause in _CAUSES.items() if isinstance(self.error, kind))
        return next(causes, "It could not finish.")

    @property
    def _location(self) -> str:
        return f"It is in {self.path}." if self.path else ""


def _joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def _without_mentions(text: str) -> str:
    return text.replace("@", "@\N{ZERO WIDTH SPACE}")
