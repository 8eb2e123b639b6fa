"""What makes a run easy to read in MLflow's page: a saved view of its trials, and a description.

MLflow has no call that saves a view. Its page keeps one in a tag of the experiment, as written here, and
tests/acceptance/test_mlflow_page.py fails if a release reads it otherwise.
"""

import json
from typing import Any

from orchestrator.reporting.formatting import distinct_scores, format_score, markdown_text
from orchestrator.run_folder.result import RunResult, scores_of
from orchestrator.tracking.relocation import RUN_TAG
from orchestrator.tracking.scalars import marked_winner, trial_params

VIEW_TAG = "mlflow.sharedViewState."  # and the view's key, which is the parent run's id
# Without it, the page opens an experiment at an invitation to trace an agent.
TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}
SAMPLES = "samples.json"


def view_route(experiment_id: str, key: str | None) -> str:
    route = f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    return f"{route}&viewStateShareKey={key}" if key else route


def saved_view(run: RunResult, run_id: str, created_ms: int) -> str:
    """Returns the tag of a view that lists the run's trials, best first, by what sets them apart."""
    metrics = [
        *(f"kept_{name}" for name in _score_names(run)),
        f"{'start' if run.start else 'base'}_{run.metric}",
    ]
    widths = {f"metrics.`{name}`": 50 + 8 * len(name) for name in metrics}
    searched = dict.fromkeys(key for trial in run.trials for key in trial_params(trial))
    columns = [*widths, *(f"params.`{key}`" for key in searched)]
    columns += ["tags.`status`", "tags.`steps`"]
    curves = dict.fromkeys([run.metric, "loss", "lr", "grad_norm"])
    state = {
        "searchFilter": f"tags.`{RUN_TAG}` = '{run_id}'",
        "orderByKey": f"metrics.`kept_{run.metric}`",
        "orderByAsc": run.mode == "min",
        "selectedColumns": columns,
        "columnOrder": list(widths),  # without which the widths are not applied
        "columnWidths": widths,
        "compareRunSections": [{"uuid": "curves", "name": "Curves", "display": True, "isReordered": True}],
        "compareRunCharts": [_line_chart(name) for name in curves],
    }
    return json.dumps({"name": run.name, "createdAt": created_ms, "state": json.dumps(state)})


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


def description(run: RunResult, experiment_id: str, parent_id: str) -> str:
    """Returns Markdown. The links come first, since the page fades later lines and takes no click there."""
    links = [f"[All trials]({view_route(experiment_id, parent_id)})"]
    if run.samples:
        links.append(f"[Sample answers](#/experiments/{experiment_id}/runs/{parent_id}/artifacts/{SAMPLES})")
    lines = [" · ".join(links)]
    if run.best and run.best.eval_loss is not None:
        before, after = scores_of(run.start or run.base), scores_of(run.best)
        changes = (
            f"{name} {format_score(before.get(name))} → {format_score(after.get(name))}"
            for name in _score_names(run)
        )
        label = f"{run.best.id} (winner)" if marked_winner(run) else run.best.id
        lines.append(f"**{label}:** {markdown_text(', '.join(changes))}")
    return "\n\n".join([*lines, *map(markdown_text, run.findings)])


def _score_names(run: RunResult) -> list[str]:
    """The score that ranks the trials comes first."""
    return list(dict.fromkeys([run.metric, *distinct_scores(scores_of(run.best or run.base))]))
