"""The public `Run`: a stored result, with methods that report on it and generate from its winner."""

import os
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from orchestrator.reporting.console import as_text
from orchestrator.reporting.frames import leaderboard_frame
from orchestrator.reporting.html import fragment, write_report
from orchestrator.run_folder.folder import open_result
from orchestrator.run_folder.result import RunResult

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from workers.model.standalone import PyfuncModel


class Run(RunResult):
    """A run's result. `best` is the winning trial, or None if none has ended well."""

    @classmethod
    def of(cls, result: RunResult) -> Self:
        return cls(**{field.name: getattr(result, field.name) for field in fields(result)})

    def to_pandas(self) -> "pandas.DataFrame":
        """The leaderboard: a row per trial, best first."""
        return leaderboard_frame(self)

    def plot(self) -> "Figure":
        """Loss curves, and the score against each searched key, as a Matplotlib figure."""
        from orchestrator.reporting.charts import overview

        return overview(self)

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes a self-contained HTML page, by default report.html in the run folder."""
        return write_report(self, path)

    @overload
    def generate(self, prompt: str | list[dict[str, str]], *, max_new_tokens: int | None = None) -> str: ...
    @overload
    def generate(
        self, prompt: list[str] | list[list[dict[str, str]]], *, max_new_tokens: int | None = None
    ) -> list[str]: ...
    def generate(self, prompt: Any, *, max_new_tokens: int | None = None) -> str | list[str]:
        """The winner's greedy answer to a text or to chat messages, or its answers to a list of those."""
        from orchestrator.inference.load import answer

        return answer(self._responder, prompt, max_new_tokens)

    @cached_property
    def _responder(self) -> "PyfuncModel":
        from orchestrator.inference.load import open_responder

        return open_responder(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_responder"}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return fragment(self)


def open_run(run: str | os.PathLike[str]) -> Run:
    """Reads a run's result, finished or not. `run` is its folder, or its name in the default output."""
    return Run.of(open_result(run))
