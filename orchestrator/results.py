"""What a run found: the objects behind result.json. Their methods load heavy libraries only when called."""

import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from workers.spec import LOSS, Goal

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from workers.model.generate import Responder

FORMAT = 1


@dataclass(frozen=True)
class DataSummary:
    """rows_read = train_rows + eval_rows + all that is dropped + all that is unused."""

    rows_read: int
    train_rows: int
    eval_rows: int
    dropped: dict[str, int]  # by reason
    unused: dict[str, int]  # by the key that set the limit
    truncated: int  # rows that were kept but cut short
    fingerprint: str = ""  # of the files' contents, and all that decided their tokens
    train_blocks: int | None = None  # that pretraining cuts the rows into
    eval_blocks: int | None = None

    @property
    def train_examples(self) -> int:
        return self.train_blocks or self.train_rows

    @property
    def eval_examples(self) -> int:
        return self.eval_blocks or self.eval_rows

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Scores:
    eval_loss: float | None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """A held-out prompt, and how it is answered before and after training."""

    prompt: str
    reference: str
    before: str
    after: str


@dataclass(frozen=True)
class Gap:
    """A trial's score minus the winner's, with a 95% interval. It is tied if that includes 0."""

    mean: float
    low: float
    high: float
    tied: bool


@dataclass(frozen=True)
class Trial:
    """One configuration. `path` is the folder of the weights that earned `eval_loss` and `metrics`."""

    id: str
    params: dict[str, Any]
    status: str  # finished, stopped, diverged or failed; running until it ends
    steps: int
    eval_loss: float | None
    metrics: dict[str, float]
    path: str | None
    mlflow_run_id: str | None
    error: str | None
    parameters: int | None = None  # in the saved weights
    gap: Gap | None = None


@dataclass(frozen=True, repr=False)
class Run:
    """A run's result. `best` is the winning trial, or None if none has ended well."""

    path: str
    status: str  # finished, failed, interrupted or running
    data: DataSummary
    base: Scores
    trials: list[Trial]
    best: Trial | None
    samples: list[Sample]
    mlflow_run_id: str | None
    error: str | None
    metric: str = LOSS  # what trials are ranked by
    mode: str = "min"
    smallest_tied: Trial | None = None  # the winner, unless a smaller trial is tied with it
    out_of_time: bool = False
    registered_model: str | None = None

    @property
    def name(self) -> str:
        return Path(self.path).name

    def ranked(self) -> list[Trial]:
        """The trials, best first. Those that cannot win come last, and ties go to the earlier one."""

        def place(trial: Trial) -> tuple[Any, ...]:
            scored = trial.eval_loss is not None
            cost = Goal(self.metric, self.mode).cost(scores_of(trial)) if scored else ()
            return not can_win(trial), not scored, cost

        return sorted(self.trials, key=place)

    def to_dict(self) -> dict[str, Any]:
        """The contents of result.json."""
        return {"format": FORMAT, **asdict(self), "data": self.data.to_dict()}

    def to_pandas(self) -> "pandas.DataFrame":
        """The leaderboard: a row per trial, best first."""
        from orchestrator.views.frames import leaderboard_frame

        return leaderboard_frame(self)

    def plot(self) -> "Figure":
        """Loss curves, and the score against each searched key, as a Matplotlib figure."""
        from orchestrator.views.charts import overview

        return overview(self)

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes a self-contained HTML page, by default report.html in the run folder."""
        from orchestrator.views.report import write_report

        return write_report(self, path)

    @overload
    def generate(self, prompt: str | list[dict[str, str]], *, max_new_tokens: int | None = None) -> str: ...
    @overload
    def generate(
        self, prompt: list[str] | list[list[dict[str, str]]], *, max_new_tokens: int | None = None
    ) -> list[str]: ...
    def generate(self, prompt: Any, *, max_new_tokens: int | None = None) -> str | list[str]:
        """The winner's greedy answer to a text or to chat messages, or its answers to a list of those."""
        from orchestrator.answers import answer

        return answer(self._responder, prompt, max_new_tokens)

    @cached_property
    def _responder(self) -> "Responder":
        from orchestrator.answers import open_responder

        return open_responder(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_responder"}

    def __repr__(self) -> str:
        from orchestrator.terminal.summary import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from orchestrator.views.report import fragment

        return fragment(self)


def scores_of(holder: Trial | Scores) -> dict[str, Any]:
    return {LOSS: holder.eval_loss, **holder.metrics}


def can_win(trial: Trial) -> bool:
    return trial.status in ("finished", "stopped")


def run_from_dict(content: dict[str, Any], path: str) -> Run:
    """`path` is where the folder is now, which need not be where it was written."""

    def trial(values: dict[str, Any]) -> Trial:
        moved: Any = values["path"] and path + values["path"].removeprefix(content["path"])
        gap: Any = values["gap"] and Gap(**values["gap"])
        return Trial(**values | {"path": moved, "gap": gap})

    nested: dict[str, Any] = {
        "path": path,
        "data": DataSummary(**content["data"]),
        "base": Scores(**content["base"]),
        "trials": [trial(values) for values in content["trials"]],
        "best": content["best"] and trial(content["best"]),
        "smallest_tied": content["smallest_tied"] and trial(content["smallest_tied"]),
        "samples": [Sample(**values) for values in content["samples"]],
    }
    return Run(**{name: value for name, value in content.items() if name != "format"} | nested)
