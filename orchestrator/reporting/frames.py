"""Runs as pandas tables."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from orchestrator.reporting.few_rows import as_shown
from orchestrator.reporting.formatting import searched_keys
from orchestrator.reporting.leaderboard import score_names
from orchestrator.run_folder.folder import open_result, read_spec
from orchestrator.run_folder.result import RunResult, scores_of
from workers.errors import InputError
from workers.spec import flatten
from workers.storage import Folder

if TYPE_CHECKING:
    import pandas

# These cannot change a winner's weights or scores. Of a sweep, the winner's own values are compared.
_UNCOMPARED = {"name", "output", "on_change", "compute", "sweep", "tracking", "hub", "hooks"}
_GAP_COLUMNS = {"gap_low": "low", "gap_high": "high", "tied": "tied"}


def leaderboard_frame(run: RunResult) -> "pandas.DataFrame":
    import pandas

    keys = searched_keys(trial.params for trial in run.trials)
    return pandas.DataFrame(
        {"trial": trial.id}
        | {key: trial.params.get(key) for key in keys}
        | {"status": trial.status, "steps": trial.steps}
        | {name: scores_of(trial).get(name) for name in score_names(run)}
        | {column: getattr(trial.gap, field, None) for column, field in _GAP_COLUMNS.items()}
        | {"parameters": trial.parameters, "path": trial.path}
        for trial in as_shown(run).ranked()
    )


def compare(runs: Iterable[RunResult | str | os.PathLike[str]]) -> "pandas.DataFrame":
    """Returns a row per run: its winner's scores, and the settings in which the winners differ.

    Scores are comparable between rows with the same `data`, a fingerprint of the rows and their tokens.
    """
    import pandas

    if isinstance(runs, RunResult | str | os.PathLike):
        raise InputError("compare takes a list of runs. Put brackets around them.")
    results = [open_result(run) if isinstance(run, str | os.PathLike) else run for run in runs]
    for run in results:
        if not isinstance(run, RunResult):  # such as the error that run_all gives for a job that failed
            raise InputError(f"compare takes runs and their folders, and was given {run!r}. Leave it out.")
    specs = [read_spec(Folder(run.path)).with_params(run.best.params if run.best else {}) for run in results]
    settings = [flatten(spec.model_dump(exclude=_UNCOMPARED)) for spec in specs]
    keys = dict.fromkeys(key for flat in settings for key in flat)
    differing = [key for key in keys if any(flat.get(key) != settings[0].get(key) for flat in settings)]
    names = dict.fromkeys(name for run in results for name in score_names(run))
    start_names = names if any(run.start for run in results) else {}
    return pandas.DataFrame(
        {"run": run.name, "status": run.status, "trials": len(run.trials)}
        | {"best": run.best.id if run.best else None}
        | {name: scores_of(run.best).get(name) if run.best else None for name in names}
        | {f"base_{name}": scores_of(run.base).get(name) for name in names}
        | {f"start_{name}": scores_of(run.start).get(name) if run.start else None for name in start_names}
        | {key: flat.get(key) for key in differing}
        | {"parameters": run.best.parameters if run.best else None, "data": run.data.fingerprint[:8]}
        for run, flat in zip(results, settings, strict=True)
    )
