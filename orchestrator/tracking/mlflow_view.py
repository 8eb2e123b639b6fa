"""What makes a run easy to read in MLflow's page: a saved view of its trials, and a description.

MLflow has no call that saves a view. Its page keeps one in a tag of the experiment, as written here, and
tests/acceptance/test_mlflow_page.py fails if a release reads it otherwise.
"""

import json
from typing import Any

from orchestrator.reporting.formatting import (
    distinct_scores,
    format_param,
    format_score,
    markdown_text,
)
from orchestrator.run_folder.result import RunResult, scores_of
from orchestrator.tracking.relocation import RUN_TAG
from orchestrator.tracking.scalars import marked_winner, trial_params

VIEW_TAG = "mlflow.sharedViewState."  # and the view's key, which is the parent run's id
# Without it, the page opens an experiment at an invitation to trace an agent.
TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}
_LISTED_TRIALS = 10


def view_route(experiment_id: str, key: str | None) -> str:
    route = f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    return f"{route}&viewStateShareKey={key}" if key else route


def saved_view(run: RunResult, run_id: str, parent_id: str, started_ms: int) -> str:
    """Returns the tag of a view that lists the run's trials, best first, by what sets them apart."""
    columns = [
        *(f"metrics.`kept_{name}`" for name in _score_names(run)),
        *(f"params.`{key}`" for key in _searched(run)),
        "tags.`status`",
        "tags.`steps`",
    ]
    curves = dict.fromkeys([run.metric, "loss", "lr", "grad_norm"])
    state = {
        "searchFilter": f"tags.`{RUN_TAG}` = '{run_id}'",
        "orderByKey": f"metrics.`kept_{run.metric}`",
        "orderByAsc": run.mode == "min",
        "selectedColumns": columns,
        "runsExpanded": {parent_id: True},
        "compareRunSections": [{"uuid": "curves", "name": "Curves", "display": True, "isReordered": True}],
        "compareRunCharts": [_line_chart(name) for name in curves],
    }
    return json.dumps({"name": run.name, "createdAt": started_ms, "state": json.dumps(state)})


def _line_chart(metric: str) -> dict[str, Any]:
    return {
        "uuid": metric,
        "type": "LINE",
        "metricSectionId": "curves",
        "metricKey": metric,
        "xAxisKey": "step",
        "scaleType": "linear",
        "xAxisScaleType": "linear",
        "lineSmoothness": 0,
        "runsCountToCompare": 10,
    }


def description(run: RunResult, route: str) -> str:
    """Returns Markdown with the leaderboard and the findings."""
    keys, names = _searched(run), _score_names(run)
    rows = [["trial", *names, *keys, "steps", "status"]]
    for label, scores in (("base model", run.base), ("model.adapter", run.start)):
        if scores and scores.eval_loss is not None:
            cells = [format_score(scores_of(scores).get(name)) for name in names]
            rows.append([label, *cells, *[""] * (len(keys) + 2)])
    for trial in run.ranked()[:_LISTED_TRIALS]:
        label = f"{trial.id} (winner)" if trial.id == marked_winner(run) else trial.id
        cells = [format_score(scores_of(trial).get(name)) for name in names]
        params = trial_params(trial)
        cells += [format_param(params[key]) if key in params else "" for key in keys]
        rows.append([label, *cells, str(trial.steps), trial.status])
    table = [f"| {' | '.join(map(markdown_text, row))} |" for row in rows]
    table.insert(1, "|---" * len(rows[0]) + "|")
    links = f"[All trials]({route})"
    if run.samples:
        links += ". The sample answers are in samples.json, under Artifacts."
    return "\n\n".join(["\n".join(table), links, *map(markdown_text, run.findings)])


def _score_names(run: RunResult) -> list[str]:
    """The score that ranks the trials comes first."""
    return list(dict.fromkeys([run.metric, *distinct_scores(scores_of(run.best or run.base))]))


def _searched(run: RunResult) -> list[str]:
    return list(dict.fromkeys(key for trial in run.trials for key in trial_params(trial)))
