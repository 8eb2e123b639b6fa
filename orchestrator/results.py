"""The public `Run`: a stored result, with methods that report on it and generate from its winner."""

import os
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from orchestrator.inference import open_model
from orchestrator.reporting.console import as_text
from orchestrator.reporting.frames import leaderboard_frame
from orchestrator.reporting.html import fragment, write_report
from orchestrator.run_folder.folder import open_result
from orchestrator.run_folder.result import RunResult

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from orchestrator.inference.tuned_model import TunedModel

_Messages = list[dict[str, Any]]
_Prompts = list[str] | list[_Messages]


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
    def generate(
        self, prompt: str | _Messages, *, images: Sequence[Any] = (), max_new_tokens: int | None = None
    ) -> str: ...
    @overload
    def generate(
        self, prompt: _Prompts, *, images: Sequence[Any] = (), max_new_tokens: int | None = None
    ) -> list[str]: ...
    def generate(
        self, prompt: Any, *, images: Sequence[Any] = (), max_new_tokens: int | None = None
    ) -> str | list[str]:
        """The winner's greedy completion of a text or of chat messages, or of each in a list of those.

        `images` are paths, URIs, bytes or Pillow images. For a list, give an entry for each prompt.
        """
        answer: str | list[str] = self._model.generate(prompt, images=images, max_new_tokens=max_new_tokens)
        return answer

    @cached_property
    def _model(self) -> "TunedModel":
        return open_model(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return fragment(self)


def open_run(run: str | os.PathLike[str]) -> Run:
    """Reads a run's result, finished or not. `run` is its folder, or its name in the default output."""
    return Run.of(open_result(run))
