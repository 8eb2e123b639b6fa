"""A trial's steps as TensorBoard and W&B get them: in order, once each, under transformers' names."""

import math
from collections.abc import Mapping

from orchestrator.run_folder.result import RunResult, Trial, scores_of
from workers.contract.protocol import StepRecord
from workers.sections import Params
from workers.spec import Spec, flatten

Scalars = dict[str, float]


def trial_params(trial: Trial) -> Params:
    """Returns what the search chose, with an automatic rate as its number."""
    return ({"train.lr": trial.lr} if trial.lr else {}) | trial.params


def marked_winner(run: RunResult) -> str | None:
    """Returns the id of the trial that has beaten the others, once the run has finished."""
    return run.best.id if run.best and run.status == "finished" and len(run.trials) > 1 else None


def settings_with(spec: Spec, params: Params) -> Params:
    """Returns the settings that can change a trial, by their dotted keys."""
    settings = flatten(spec.with_params(params).model_dump(exclude={"tracking", "sweep", "hooks"}))
    return {key: value for key, value in settings.items() if value is not None}


def named_scores(scores: Mapping[str, float | None], section: str) -> Scalars:
    return {f"{section}/{name.removeprefix('eval_')}": v for name, v in scores.items() if v is not None}


def settled_steps(
    spec: Spec, run: RunResult, trial: Trial, records: list[StepRecord], first: int
) -> dict[int, Scalars]:
    """Returns the steps from `first` on that will gain nothing more. Step 0 has the scores before training.

    Neither tracker can add to a step once it has a later one. So the newest is kept back until the journal
    has it, with any evaluation.
    """
    steps = {0: named_scores(scores_of(run.start or run.base), "eval")} if first == 0 else {}
    newest = max((record["step"] for record in records), default=0)
    scores = {*spec.score_names, *spec.set_losses}
    for record in records:
        if first <= record["step"] <= max(trial.steps, newest - 1):
            steps[record["step"]] = _scalars(record, scores)
    return steps


def _scalars(record: StepRecord, scores: set[str]) -> Scalars:
    values = {name: math.nan if value is None else value for name, value in record.items() if name != "step"}
    trained = {
        f"train/{'learning_rate' if name == 'lr' else name.removeprefix('train_')}": value
        for name, value in values.items()
        if name not in scores
    }
    return trained | named_scores({name: values[name] for name in values if name in scores}, "eval")
