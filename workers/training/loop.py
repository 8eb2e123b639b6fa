"""The training loop: one trial, from wherever it stands to the end of a segment."""

import math
import time
from collections.abc import Iterable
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
    """A trial in memory. A step's number fixes its data, learning rate and seeds: `history` is the state."""

    id: str
    spec: Spec
    runner: StepRunner
    objective: Objective
    checkpoints: Checkpoints
    history: list[StepRecord]


def train_until(
    trial: ActiveTrial,
    schedule: Schedule,
    until: int,
    train: SplitReader,
    evaluator: Evaluator,
    channel: Channel,
) -> WorkResult:
    ranks = trial.runner.ranks
    eval_steps = set(schedule.stops)
    every = trial.spec.train.checkpoint_every
    save_every = math.ceil(train.rows / trial.spec.train.batch_size) if every == "epoch" else every
    # Where a time budget began the decay, if it did. With more time, training goes on from there.
    cut_at = schedule.decay_start if schedule.is_flexible and schedule.decay_start not in eval_steps else None
    saved_at = time.monotonic()
    for step in range(len(trial.history) + 1, until + 1):
        record = _train_step(trial, step, schedule, train)
        trial.history.append(record)
        if has_diverged(record):
            break
        is_due = step % save_every == 0 if save_every else time.monotonic() - saved_at > CHECKPOINT_SECONDS
        command = channel.report(trial.id, record) if ranks.is_main else None
        command, is_due = ranks.broadcast((command, is_due))
        if command == "wrap up" and schedule.is_winding_down(step - 1):
            command = "continue"

        scored_rows = None
        if (step in eval_steps or command == "wrap up") and evaluator.rows:
            scores, scored_rows = evaluator.evaluate(trial.runner, trial.objective)
            record |= scores
            if has_diverged(record):
                break
        if step in eval_steps or is_due or command != "continue":
            _save_checkpoint(trial, scored_rows, cut_at)
            saved_at = time.monotonic()
        if command != "continue":
            return WorkResult(history=list(trial.history), abandoned=command == "stop" and step < until)
    return WorkResult(history=list(trial.history))


def _train_step(trial: ActiveTrial, step: int, schedule: Schedule, train: SplitReader) -> StepRecord:
    started = time.perf_counter()
    seed, lr = trial.spec.train.seed, schedule.lr(step)
    examples = train.take(_positions(trial.spec, train.rows, step))
    batch = trial.objective.prepare_batch(examples, trial.runner, hashed(seed, step))
    dropout_seed = hashed(seed, step, trial.runner.ranks.rank)
    loss, grad_norm, terms = trial.runner.train(batch, lr, dropout_seed)
    record = {"step": step, "loss": loss, "lr": lr, "grad_norm": grad_norm}
    record |= {"tokens": sum(map(len, batch.examples)), "seconds": time.perf_counter() - started}
    if len(terms) > 1 or batch.metrics:  # a lone term would only repeat the loss
        record |= terms | batch.metrics
    return {name: value if math.isfinite(value) else None for name, value in record.items()}


def trained_positions(spec: Spec, rows: int, steps: int) -> Iterable[int]:
    """Lists the rows that a trial trains on in its first steps."""
    if steps * spec.train.batch_size >= rows:
        return range(rows)
    return (position for step in range(1, steps + 1) for position in _positions(spec, rows, step))


def _positions(spec: Spec, rows: int, step: int) -> list[int]:
    return step_positions(step, rows, spec.train.batch_size, spec.train.seed if spec.data.shuffle else None)


def _save_checkpoint(trial: ActiveTrial, scored_rows: pa.Table | None, also_keep: int | None) -> None:
    engine = trial.runner.engine
    weights = gather_weights(engine.model, engine.gather)
    moments = engine.gather_moments()
    if not engine.ranks.is_main:
        return
    kept = kept_record(trial.history, trial.spec)
    kept_step = kept["step"] if kept else None
    with trial.checkpoints.writing(trial.history, kept_step, engine.loss_scale) as folder:
        save_weights(engine.model, weights, folder / WEIGHTS)
        save_file(moments, folder / OPTIMIZER)
        if scored_rows is not None:
            pq.write_table(scored_rows, folder / SCORED_ROWS)
    trial.checkpoints.prune(len(trial.history), trial.spec.train.keep_checkpoints, also_keep)
