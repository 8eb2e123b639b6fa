"""What a run found: the objects behind result.json."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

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
class Trial:
    """One configuration. `path` is the folder of the weights that earned `eval_loss`."""

    id: str
    params: dict[str, Any]
    status: str  # finished, stopped, diverged or failed; running until it ends
    steps: int
    eval_loss: float | None
    metrics: dict[str, float]
    path: str | None
    mlflow_run_id: str | None
    error: str | None


@dataclass(frozen=True)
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

    def to_dict(self) -> dict[str, Any]:
        """The contents of result.json."""
        return {"format": FORMAT, **asdict(self)}


def run_from_dict(content: dict[str, Any], path: str) -> Run:
    """`path` is where the folder is now, which need not be where it was written."""

    def trial(values: dict[str, Any]) -> Trial:
        moved: Any = values["path"] and str(Path(path, Path(values["path"]).relative_to(content["path"])))
        return Trial(**values | {"path": moved})

    return Run(
        path=path,
        status=content["status"],
        data=DataSummary(**content["data"]),
        base=Scores(**content["base"]),
        trials=[trial(values) for values in content["trials"]],
        best=content["best"] and trial(content["best"]),
        samples=[Sample(**values) for values in content["samples"]],
        mlflow_run_id=content["mlflow_run_id"],
        error=content["error"],
    )


def ranked(trials: list[Trial]) -> list[Trial]:
    """Best first. Trials that cannot win come last, and ties go to the earlier trial."""
    return sorted(
        trials, key=lambda trial: (not can_win(trial), trial.eval_loss is None, trial.eval_loss or 0)
    )


def can_win(trial: Trial) -> bool:
    return trial.status in ("finished", "stopped")
