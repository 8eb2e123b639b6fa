"""What a run found: the objects behind result.json."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.dataprep.cache import DataSummary
from workers.contract.eval_sets import SetSummary
from workers.sections import LOSS
from workers.spec import Goal

RESULT_FORMAT = 2


@dataclass(frozen=True)
class Scores:
    eval_loss: float | None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """A held-out prompt, and its completions before and after training."""

    prompt: str
    reference: str
    before: str
    after: str
    earlier_messages: str = ""  # before the prompt, unless all held-out rows have the same


@dataclass(frozen=True)
class ScoreDifference:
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
    gap: ScoreDifference | None = None
    lr: float | None = None  # at its peak
    cut_short: bool = False  # by sweep.max_time


@dataclass(frozen=True)
class RunResult:
    """A run's result. `best` is the winning trial, or None if none has ended well."""

    path: str
    status: str  # finished, failed, interrupted or running
    data: DataSummary
    base: Scores
    trials: list[Trial]
    best: Trial | None = None
    samples: list[Sample] = field(default_factory=list)
    mlflow_run_id: str | None = None
    error: str | None = None
    metric: str = LOSS  # what trials are ranked by
    mode: str = "min"
    smallest_tied: Trial | None = None  # the winner, unless a smaller trial is tied with it
    out_of_time: bool = False
    registered_model: str | None = None
    findings: list[str] = field(default_factory=list)  # what was chosen and why, once it has finished
    start: Scores | None = None  # of `model.adapter`, if the run began from one; `base` is without it
    # Why what the spec asked for after training was not done, by its key: `hub.repo` or `tracking.register`.
    publish_errors: dict[str, str] = field(default_factory=dict)
    sets: dict[str, SetSummary] = field(default_factory=dict)  # `eval.sets`, whose losses are in `metrics`

    @property
    def name(self) -> str:
        return Path(self.path).name

    def ranked(self) -> list[Trial]:
        """Lists the trials, best first. Those that cannot win come last, and ties go to the earlier one."""

        def sort_key(trial: Trial) -> tuple[Any, ...]:
            scored = trial.eval_loss is not None
            cost = Goal(self.metric, self.mode).cost(scores_of(trial)) if scored else ()
            return not can_win(trial), not scored, cost

        return sorted(self.trials, key=sort_key)

    def to_dict(self) -> dict[str, Any]:
        """Returns the contents of result.json."""
        return {"format": RESULT_FORMAT, **asdict(self), "data": self.data.to_dict()}


def scores_of(holder: Trial | Scores) -> dict[str, Any]:
    return {LOSS: holder.eval_loss, **holder.metrics}


def can_win(trial: Trial) -> bool:
    return trial.status in ("finished", "stopped")


def run_from_dict(content: dict[str, Any], path: str) -> RunResult:
    """Parses result.json. `path` is where the folder is now, which need not be where it was written."""

    def trial(values: dict[str, Any]) -> Trial:
        moved = path + values["path"].removeprefix(content["path"]) if values["path"] else None
        gap = ScoreDifference(**values["gap"]) if values["gap"] else None
        return replace(Trial(**values), path=moved, gap=gap)

    parsed = {name: value for name, value in content.items() if name != "format"}
    parsed |= {name: trial(content[name]) for name in ("best", "smallest_tied") if content[name]}
    parsed.update(path=path, data=DataSummary(**content["data"]), base=Scores(**content["base"]))
    parsed["start"] = Scores(**content["start"]) if content.get("start") else None
    parsed["trials"] = [trial(values) for values in content["trials"]]
    parsed["samples"] = [Sample(**values) for values in content["samples"]]
    parsed["sets"] = {name: SetSummary(**counts) for name, counts in content.get("sets", {}).items()}
    return RunResult(**parsed)
