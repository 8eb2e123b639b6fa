"""Runs as pandas tables."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from orchestrator.reporting.leaderboard import score_names
from orchestrator.run_folder.folder import open_result, read_spec
from orchestrator.run_folder.result import RunResult, Trial, scores_of
from workers.errors import InputError
from workers.spec import flatten
from workers.storage import Folder

if TYPE_CHECKING:
    import pandas

_LEARNED_FROM = {"model", "data", "lora", "train"}


def leaderboard_frame(run: RunResult) -> "pandas.DataFrame":
    import pandas

    def row(trial: Trial) -> dict[str, Any]:
        gap = trial.gap
        return {
            "trial": trial.id,
            **{key: trial.params.get(key) for other in run.trials for key in other.params},
            "status": trial.status,
            "steps": trial.steps,
            **{name: scores_of(trial).get(name) for name in score_names(run)},
            **{"gap_low": gap and gap.low, "gap_high": gap and gap.high, "tied": gap and gap.tied},
            **{"parameters": trial.parameters, "path": trial.path},
        }

    return pandas.DataFrame([row(trial) for trial in run.ranked()])


def _opened(run: object) -> RunResult:
    if isinstance(run, str | os.PathLike):
        return open_result(run)
    if not isinstance(run, RunResult):  # such as the error that run_all gives for a job that failed
        raise InputError(f"compare takes runs and their folders, and was given {run!r}. Leave it out.")
    return run


def compare(runs: Iterable[RunResult | str | os.PathLike[str]]) -> "pandas.DataFrame":
    """A row per run: its winner's scores, and the settings in which the winners differ.

    Scores are comparable between rows with the same `data`, a fingerprint of the rows and their tokens.
    """
    import pandas

    if isinstance(runs, RunResult | str | os.PathLike):
        raise InputError("compare takes a list of runs. Put brackets around them.")
    opened = [_opened(run) for run in runs]
    specs = [read_spec(Folder(run.path)).with_params(run.best.params if run.best else {}) for run in opened]
    settings = [flatten(spec.model_dump(include=_LEARNED_FROM)) for spec in specs]
    keys = dict.fromkeys(key for one in settings for key in one)
    differing = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    names = dict.fromkeys(name for run in opened for name in score_names(run))
    rows = [
        {"run": run.name, "status": run.status, "trials": len(run.trials), "best": run.best and run.best.id}
        | {name: scores_of(run.best).get(name) if run.best else None for name in names}
        | {f"base_{name}": scores_of(run.base).get(name) for name in names}
        | {key: own.get(key) for key in differing}
        | {"parameters": run.best and run.best.parameters, "data": run.data.fingerprint[:8]}
        for run, own in zip(opened, settings, strict=True)
    ]
    return pandas.DataFrame(rows)
