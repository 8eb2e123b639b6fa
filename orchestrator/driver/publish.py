"""Writes what users take from a run folder: metrics, weights, the winner and result.json."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from orchestrator.dataprep.cache import DataSummary
from orchestrator.filenames import CARD, WINNERS_SPEC
from orchestrator.reporting.model_card import winners_card
from orchestrator.run_folder import migrations
from orchestrator.run_folder.folder import read_identity
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.run_folder.result import RunResult, Sample, Scores, Trial, can_win
from orchestrator.run_folder.trained_rows import copy_trained_rows
from orchestrator.specs.yaml_file import yaml_text
from workers.contract.checkpoint import EARLIER_MESSAGES, SCORED_ROWS, WEIGHTS, Checkpoints
from workers.contract.eval_sets import scored_rows_file
from workers.contract.plan import Plan
from workers.errors import StoreError
from workers.sections import LOSS
from workers.spec import Spec, flatten, without
from workers.storage import Folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

_WINNER = ".winner.json"  # which trial is in the winner's folder
_FORMAT = 1  # of that file
_BY_MACHINE = ("compute.", "model.dtype")


def weights_name(spec: Spec) -> str:
    return "adapter" if spec.lora else "model"


def publish_trial(
    run: Folder, spec: Spec, processor: "PreTrainedTokenizerBase | ProcessorMixin", state: TrialState
) -> TrialState:
    """Writes an ended trial's metrics and kept weights, and returns it with their parameter count.

    If those weights are gone, it keeps the best that are left, with their own scores.
    """
    folder = run / "trials" / state.id
    folder.write("metrics.jsonl", "".join(json.dumps(record) + "\n" for record in state.history).encode())
    if not (step := _published_step(spec, state)):
        return state
    checkpoints, earlier = Checkpoints(folder), state.published
    while not checkpoints.has_weights(step):
        if earlier and earlier.kept_step(spec) == step and (folder / weights_name(spec)).names():
            return replace(state, parameters=earlier.parameters)
        state = replace(state, lost=[*state.lost, step])
        if state.status == "diverged" and not state.kept_step(spec):
            return state
        if not (step := state.kept_step(spec)) or step in state.lost:
            cause = f"{folder.path} has lost its checkpoints"
            raise StoreError(
                f"{cause}. The same command goes on from those that are back, or from the start."
            )
    checkpoint = checkpoints.at(step)
    for name in filter(checkpoint.has, [SCORED_ROWS, *map(scored_rows_file, spec.eval.sets)]):
        folder.write(name, checkpoint.read(name))
    with (folder / weights_name(spec)).staged() as stage:
        (checkpoint / WEIGHTS).copy_to(stage)
        processor.save_pretrained(stage)
        copy_trained_rows(run, stage)
        return replace(state, parameters=sum(map(_parameters, stage.glob("*.safetensors"))))


def _parameters(file: Path) -> int:
    with safe_open(file, "numpy") as tensors:
        return sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118


def _published_step(spec: Spec, state: TrialState) -> int | None:
    return None if state.status in ("running", "failed") else state.kept_step(spec)


def publish_winner(run: Folder, spec: Spec, result: RunResult) -> None:
    """Copies the winner's weights and writes their model card, unless they are there: users edit the card."""
    if result.best is None or result.best.path is None:
        return
    target, winner = run / weights_name(spec), {"trial": result.best.id, "steps": result.best.steps}
    if target.has(CARD):  # which is written last
        found = run.read_json(_WINNER, _FORMAT) if run.has(_WINNER) else migrations.published_winner(target)
        if winner.items() <= found.items():
            return
    card = winners_card(run, spec, result, result.best)
    run.remove(_WINNER)  # so that a kill leaves none that names the wrong trial
    with target.staged(CARD) as stage:
        Folder(result.best.path).copy_to(stage)
        (stage / CARD).write_text(card, encoding="utf-8")
    run.write_json(_WINNER, {"format": _FORMAT} | winner)


def publish_winners_spec(run: Folder, spec: Spec, data: DataSummary, winner: TrialState) -> None:
    """Writes a spec that trains the winner's weights again, and publishes them nowhere."""
    job, identity = data.plan(spec), read_identity(run)
    trial, step = job.for_trial(winner.params), winner.kept_step(spec) or len(winner.history)
    settings = winner.params | winner.schedule_in(job).settings(step)
    settings |= {"train.epochs": float(f"{step / trial.epoch_steps:.3g}"), "train.eval_every": step}
    settings |= {"name": f"{run.name[:90]}-winner"}
    settings |= {"sweep": None, "hub": {}, "hooks": [], "tracking.register": None, "tracking.alias": None}
    if spec.data.overlong == "auto":
        settings["data.overlong"] = "drop"
    if spec.data.eval_fraction == "auto":
        held_out = 0 if spec.data.eval else data.eval_rows + data.unused.get("data.max_eval_rows", 0)
        settings["data.eval_fraction"] = held_out / (held_out + data.train_rows)
    tree = (identity.pinned(spec) if identity else spec).with_params(settings).model_dump()
    # What is still automatic follows the machine.
    by_machine = [
        key for key, value in flatten(tree).items() if value == "auto" and key.startswith(_BY_MACHINE)
    ]
    run.write(WINNERS_SPEC, yaml_text(without(tree, by_machine)).encode())


def summarize(run: Folder, spec: Spec, data: DataSummary, journal: Journal) -> RunResult:
    """Builds the result so far from the journal, with the status `running` and no MLflow ids."""
    base, job = _scores(journal.baseline or {}), data.plan(spec)
    trials = [_trial(run, job, state) for state in journal.trials.values()]
    result = RunResult(run.path, "running", data, base, trials, metric=spec.goal.metric, mode=spec.goal.mode)
    if spec.model.adapter:
        result = replace(result, base=_scores(journal.base or {}), start=base)
    if not (best := next(filter(can_win, result.ranked()), None)):
        return result
    pairs = zip(journal.samples.get(None, []), journal.samples.get(best.id, []), strict=False)
    samples = [
        Sample(old["prompt"], old["reference"], old["answer"], new["answer"], old.get(EARLIER_MESSAGES, ""))
        for old, new in pairs
    ]
    return replace(result, best=best, samples=samples[: spec.eval.samples])


def _scores(named: dict[str, Any]) -> Scores:
    return Scores(named.get(LOSS), {name: score for name, score in named.items() if name != LOSS})


def _trial(run: Folder, job: Plan, state: TrialState) -> Trial:
    spec = job.spec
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
        lr=state.schedule_in(job).peak_lr,
        cut_short=state.cut_short,
    )
