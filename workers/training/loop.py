"""The training loop: one trial, from wherever it stands to the end of a segment."""

import io
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from workers.contract.checkpoint import OPTIMIZER, WEIGHTS, Checkpoints
from workers.contract.protocol import Abandoned, Channel, StepRecord, WorkResult, has_diverged, kept_record
from workers.contract.schedule import Schedule
from workers.data.shards import SplitReader
from workers.data.shards.order import step_positions
from workers.model.precision import NotFinite
from workers.model.weights import gather_weights, save_weights
from workers.objectives import Objective
from workers.sections import LOSS
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.storage import hashed
from workers.storage.tensors import save_shards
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
    """Checkpoints before each evaluation, which may be long or never end. Resumes with one that is due."""
    ranks, history = trial.runner.ranks, trial.history
    eval_steps = set(schedule.stops)
    every = trial.spec.train.checkpoint_every
    save_every = math.ceil(train.rows / trial.spec.train.batch_size) if every == "epoch" else every
    # Where a time budget began the decay, if it did. With more time, training goes on from there.
    cut_at = schedule.decay_start if schedule.is_flexible and schedule.decay_start not in eval_steps else None
    if len(history) in eval_steps and evaluator.rows and LOSS not in history[-1]:
        _evaluate(trial, evaluator)
    saved_at, command = time.monotonic(), "continue"
    while len(history) < until and command == "continue" and not (history and has_diverged(history[-1])):
        step = len(history) + 1
        try:
            history.append(_train_step(trial, step, schedule, train))
        except (Abandoned, NotFinite):  # the weights are still those of the last step
            if step > 1 and ranks.broadcast(ranks.is_main and step - 1 not in trial.checkpoints.steps()):
                _save_checkpoint(trial)
            raise
        if has_diverged(history[-1]):
            break
        is_due = step % save_every == 0 if save_every else time.monotonic() - saved_at > CHECKPOINT_SECONDS
        command = channel.report(trial.id, history[-1]) if ranks.is_main else "continue"
        command, is_due = ranks.broadcast((command, is_due))
        if command == "wrap up" and schedule.is_winding_down(step - 1):
            command = "continue"
        if step in eval_steps or is_due or command != "continue":
            _save_checkpoint(trial)
            if (step in eval_steps or command == "wrap up") and command != "stop" and evaluator.rows:
                _evaluate(trial, evaluator)
            _prune_checkpoints(trial, cut_at)
            saved_at = time.monotonic()
    return WorkResult(history=list(history), abandoned=command == "stop")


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


def _evaluate(trial: ActiveTrial, evaluator: Evaluator) -> None:
    """Scores the last step, and adds that to its record and its checkpoint."""
    scores, tables = evaluator.evaluate_all(trial.runner, trial.objective)
    trial.history[-1] |= scores
    if trial.runner.ranks.is_main and not has_diverged(scores):
        files = {name: _parquet(table) for name, table in tables.items()}
        kept_step, loss_scale = _kept_step(trial.history, trial.spec), trial.runner.engine.loss_scale
        trial.checkpoints.add_scores(len(trial.history), scores, files, kept_step, loss_scale)
    trial.runner.ranks.barrier()


def _parquet(table: pa.Table) -> bytes:
    pq.write_table(table, content := io.BytesIO())
    return content.getvalue()


def _kept_step(history: list[StepRecord], spec: Spec) -> int | None:
    kept = kept_record(history, spec)
    return kept["step"] if kept else None


def _save_checkpoint(trial: ActiveTrial) -> None:
    engine, history = trial.runner.engine, trial.history
    weights = gather_weights(engine.model, engine.gather)
    moments = engine.gather_moments()
    if engine.ranks.is_main:
        with trial.checkpoints.writing(history, _kept_step(history, trial.spec), engine.loss_scale) as folder:
            save_weights(engine.model, weights, folder / WEIGHTS)
            save_shards(moments, folder / OPTIMIZER)
    engine.ranks.barrier()  # or the others would wait for an upload in their next collective, and time out


def _prune_checkpoints(trial: ActiveTrial, cut_at: int | None) -> None:
    if trial.runner.ranks.is_main:
        saved = set(trial.checkpoints.steps())  # the best of these stands in, if the kept one is lost
        best_left = _kept_step([record for record in trial.history if record["step"] in saved], trial.spec)
        trial.checkpoints.prune(len(trial.history), trial.spec.train.keep_checkpoints, [cut_at, best_left])
    trial.runner.ranks.barrier()
