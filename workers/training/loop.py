"""The training loop: one trial, from wherever it stands to the end of a segment."""

import math
import time
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.torch import save_file

from workers.contract.checkpoint import OPTIMIZER, SCORED_ROWS, WEIGHTS, Checkpoints
from workers.contract.protocol import Channel, StepRecord, WorkResult, has_diverged, kept_record
from workers.contract.schedule import Schedule
from workers.data.shards import SplitReader
from workers.data.shards.order import step_positions
from workers.model.weights import gather_weights, save_weights
from workers.objectives import Objective
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.storage import hashed
from workers.training.evaluate import Evaluator

CHECKPOINT_SECONDS = 600


@dataclass(frozen=True)
class ActiveTrial:
    """A trial in memory. The step number decides its data, rate and randomness, so `history` is its state."""

    id: str
    spec: Spec
    runner: StepRunner
    objective: Objective
    checkpoints: Checkpoints
    history: list[StepRecord]


def train_until(
    trial: ActiveTrial, until: int, train: SplitReader, evaluator: Evaluator, channel: Channel
) -> WorkResult:
    ranks = trial.runner.engine.ranks
    schedule = Schedule(trial.spec.train, train.rows)
    stops = set(schedule.stops)
    saved_at = time.monotonic()
    for step in range(len(trial.history) + 1, until + 1):
        record = _train_step(trial, step, schedule, train)
        trial.history.append(record)
        if has_diverged(record):
            break
        overdue = (
            trial.spec.train.checkpoint_every is None and time.monotonic() - saved_at > CHECKPOINT_SECONDS
        )
        order, overdue = ranks.broadcast((ranks.is_main and channel.report(trial.id, record), overdue))

        scored_rows = None
        if (step in stops or order == "wrap up") and evaluator.rows:
            scores, scored_rows = evaluator.evaluate(trial.runner, trial.objective)
            record |= scores
            if has_diverged(record):
                break
        if step in stops or schedule.wants_checkpoint(step) or overdue or order != "continue":
            _checkpoint(trial, scored_rows)
            saved_at = time.monotonic()
        if order != "continue":
            return WorkResult(history=list(trial.history), abandoned=order == "stop" and step < until)
    return WorkResult(history=list(trial.history))


def _train_step(trial: ActiveTrial, step: int, schedule: Schedule, train: SplitReader) -> StepRecord:
    started = time.perf_counter()
    settings = trial.spec.train
    examples = train.take(positions_of(trial.spec, train.rows, step))
    step_batch = trial.objective.prepare_batch(examples, trial.runner, hashed(settings.seed, step))
    dropout_seed = hashed(settings.seed, step, trial.runner.engine.ranks.rank)
    loss, norm, terms = trial.runner.train(step_batch, schedule.lr(step), dropout_seed)
    parts = (terms if len(terms) + len(step_batch.measures) > 1 else {}) | step_batch.measures
    return {
        "step": step,
        "loss": _finite(loss),
        "lr": schedule.lr(step),
        "grad_norm": _finite(norm),
        "tokens": sum(len(example) for example in step_batch.examples),
        "seconds": time.perf_counter() - started,
    } | {name: _finite(value) for name, value in parts.items()}


def positions_of(spec: Spec, rows: int, step: int) -> list[int]:
    return step_positions(step, rows, spec.train.batch_size, spec.train.seed if spec.data.shuffle else None)


def _checkpoint(trial: ActiveTrial, scored_rows: pa.Table | None) -> None:
    engine = trial.runner.engine
    weights, moments = gather_weights(engine.model, engine.gather), engine.gather_moments()
    if not engine.ranks.is_main:
        return
    kept = kept_record(trial.history, trial.spec)
    with trial.checkpoints.writing(
        trial.history, kept["step"] if kept else None, engine.loss_scale
    ) as folder:
        save_weights(engine.model, weights, folder / WEIGHTS)
        save_file(moments, folder / OPTIMIZER)
        if scored_rows is not None:
            pq.write_table(scored_rows, folder / SCORED_ROWS)
    trial.checkpoints.prune(len(trial.history), trial.spec.train.keep_checkpoints)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
