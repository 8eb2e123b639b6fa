"""Writes what users take from a run folder: metrics, weights, the winner and result.json."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from orchestrator.dataprep.summary import DataSummary
from orchestrator.filenames import CARD
from orchestrator.reporting.model_card import is_card_of, winners_card
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.result import RunResult, Sample, Scores, Trial, can_win
from orchestrator.tracking.sync import PARENT
from workers.contract.checkpoint import SCORED_ROWS, WEIGHTS, Checkpoints
from workers.sections import LOSS
from workers.spec import Spec
from workers.storage import Folder


def weights_name(spec: Spec) -> str:
    return "adapter" if spec.lora else "model"


def publish_trial(run: Folder, spec: Spec, processor: Any, state: TrialState) -> TrialState:
    """Returns the trial with the size of its weights."""
    folder = run / "trials" / state.id
    folder.write("metrics.jsonl", "".join(json.dumps(record) + "\n" for record in state.history).encode())
    if not (step := _published_step(spec, state)):
        return state
    checkpoint = Checkpoints(folder).at(step)
    if checkpoint.has(SCORED_ROWS):
        folder.write(SCORED_ROWS, checkpoint.read(SCORED_ROWS))
    with (folder / weights_name(spec)).staged() as stage:
        (checkpoint / WEIGHTS).copy_to(stage)
        processor.save_pretrained(stage)
        return replace(state, parameters=sum(map(_parameters, stage.glob("*.safetensors"))))


def _parameters(file: Path) -> int:
    with safe_open(file, "numpy") as tensors:
        return sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118


def _published_step(spec: Spec, state: TrialState) -> int | None:
    return None if state.status in ("running", "failed") else state.kept_step(spec)


def publish_winner(run: Folder, spec: Spec, result: RunResult) -> None:
    if result.best is None or result.best.path is None:
        return
    target = run / weights_name(spec)
    if target.has(CARD) and is_card_of(target.read(CARD).decode(), result.best):
        return
    card = winners_card(run, spec, result, result.best)
    with target.staged(CARD) as stage:
        Folder(result.best.path).copy_to(stage)
        (stage / CARD).write_text(card, encoding="utf-8")


def summarize(run: Folder, spec: Spec, data: DataSummary, journal: Journal) -> RunResult:
    """The result so far, with the status `running` and nothing of MLflow."""
    result = RunResult(
        path=run.path,
        status="running",
        data=data,
        base=_scores(journal.baseline or {}),
        trials=[_trial(run, spec, state) for state in journal.trials.values()],
        best=None,
        samples=[],
        mlflow_run_id=None,
        error=None,
        metric=spec.goal.metric,
        mode=spec.goal.mode,
    )
    if not (best := next(filter(can_win, result.ranked()), None)):
        return result
    answers = zip(journal.answers.get(None, []), journal.answers.get(best.id, []), strict=False)
    samples = [Sample(old["prompt"], old["reference"], old["answer"], new["answer"]) for old, new in answers]
    return replace(result, best=best, samples=samples)


def with_mlflow_ids(run: RunResult, ids: dict[str, str]) -> RunResult:
    trials = {trial.id: replace(trial, mlflow_run_id=ids.get(trial.id)) for trial in run.trials}
    return replace(
        run,
        trials=list(trials.values()),
        best=run.best and trials[run.best.id],
        smallest_tied=run.smallest_tied and trials[run.smallest_tied.id],
        mlflow_run_id=ids.get(PARENT),
    )


def _scores(named: dict[str, Any]) -> Scores:
    return Scores(named.get(LOSS), {name: score for name, score in named.items() if name != LOSS})


def _trial(run: Folder, spec: Spec, state: TrialState) -> Trial:
    weights, scores = run / "trials" / state.id / weights_name(spec), _scores(state.scores(spec))
    return Trial(
        id=state.id,
        params=state.params,
        status=state.status,
        steps=len(state.history),
        eval_loss=scores.eval_loss,
        metrics=scores.metrics,
        path=weights.path if _published_step(spec, state) else None,
        mlflow_run_id=None,
        error=state.error,
        parameters=state.parameters,
    )
