"""The part of a run that needs a cluster: prepare the data, start the workers, sweep, and wind down."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from orchestrator import cluster
from orchestrator.cache import Prepared, ShardCache
from orchestrator.inputs import Inputs, check_early, open_inputs
from orchestrator.plan import Placement, place, room, trial_count
from orchestrator.pool import Pool, warm_pool
from orchestrator.prepare import prepare
from orchestrator.publish import publish_trial
from orchestrator.record import Recorder
from orchestrator.results import Run
from orchestrator.runs import LOG, read_identity, start_run, write_spec
from orchestrator.sweep.journal import Journal
from orchestrator.sweep.tuner import run_sweep
from orchestrator.terminal.progress import Progress
from orchestrator.terminal.summary import data_lines
from workers.data.sources import Source
from workers.errors import InputError, OrchestratorError, RunError, first_line
from workers.protocol import Answer, Baseline, Job
from workers.spec import Spec
from workers.storage import Folder

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.25


def launch(
    spec: Spec,
    sources: list[Source],
    contents: dict[str, str],
    folder: Folder,
    journal: Journal,
    address: str | None,
    display: Progress,
) -> Run:
    identity = read_identity(folder)
    inputs = open_inputs(spec, identity.commit if identity else None)
    check_early(inputs, sources)
    display.stage("Starting Ray")
    with cluster.connect(address):
        placement = place(spec.compute, cluster.nodes(), cluster.free(), trial_count(spec.sweep))
        _wait_for_room(placement, display)
        cache = ShardCache(spec, contents, inputs.tokenizer, inputs.encoder.limit)
        if not (data := cache.find()):
            display.stage("Preparing the data")
            data = prepare(spec.data, inputs.encoder, sources, cache)
        display.stage(f"Starting {placement}")
        for line in data_lines(data.summary, data.first_drops, sources):
            display.note(line)

        identity = identity or start_run(folder, spec, inputs.spec.model.revision, contents)
        write_spec(folder, spec)
        for state in journal.trials.values():
            if state.status == "failed":
                journal.record_retry(state.id)
        recorder = Recorder(folder, identity, spec, data.summary, journal, display)
        try:
            with warm_pool(_job(inputs.spec, folder, data, placement), placement) as pool:
                work = partial(_work, inputs, folder, data, journal, recorder, pool, display)
                _supervise(work, pool, recorder, display)
        except KeyboardInterrupt:
            recorder.finish("interrupted")
            raise
        except Exception as error:
            failure = _explained(error, folder)
            recorder.finish("failed", str(failure))
            raise failure from None
        return recorder.finish("finished")


def _wait_for_room(placement: Placement, display: Progress) -> None:
    while room([cluster.free()], placement.per_worker) < placement.workers:
        display.stage(f"Waiting for the cluster to have room for {placement}")
        time.sleep(1)


def _job(spec: Spec, folder: Folder, data: Prepared, placement: Placement) -> Job:
    each = placement.per_worker
    return Job(spec, folder / "trials", data.train, data.eval, data.longest, each.gpus > 0, each.cpus)


def _work(
    inputs: Inputs,
    folder: Folder,
    data: Prepared,
    journal: Journal,
    recorder: Recorder,
    pool: Pool,
    display: Progress,
) -> None:
    """Each step skips what the journal already has. Returns early if the pool closes."""
    spec = inputs.spec
    if journal.baseline is None:
        outcome = pool.perform(Baseline())
        if outcome.error:
            raise outcome.error
        if outcome.abandoned:
            return
        journal.record_baseline(outcome.eval_loss)
        if outcome.eval_loss is not None:
            display.note(f"Held-out loss before training: {outcome.eval_loss:.4f}")
    run_sweep(spec, data.train.rows, journal, pool, partial(publish_trial, folder, spec, inputs.tokenizer))
    if not pool.is_open():
        return
    result = recorder.result()
    if result.best is None or any(trial.status == "running" for trial in result.trials):
        raise _no_winner(result)
    if not (spec.eval.samples and data.eval.rows):
        return
    display.stage("Answering held-out prompts")
    for trial, task in (
        (None, Answer({}, None)),
        (result.best.id, Answer(result.best.params, result.best.path)),
    ):
        if trial not in journal.answers:
            outcome = pool.perform(task)
            if outcome.error:
                display.note(f"There are no sample answers: {outcome.error}")
            if outcome.error or outcome.abandoned:
                return
            journal.record_answers(trial, outcome.samples)


def _supervise(work: Callable[[], None], pool: Pool, recorder: Recorder, display: Progress) -> None:
    """Runs `work` on another thread, because Tune would swallow Ctrl-C on this one."""
    done: Future[None] = Future()

    def guarded() -> None:
        try:
            work()
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    def watch() -> None:
        while wait([done], _REFRESH_SECONDS).not_done:
            recorder.update(pool.take_news())
        recorder.update(pool.take_news())

    threading.Thread(target=guarded, daemon=True).start()
    try:
        watch()
    except KeyboardInterrupt:
        display.stage("Stopping after this step, with a checkpoint (Ctrl-C again to skip it)")
        pool.close()
        watch()
        pool.wait_until_gone()
        raise
    if failure := pool.failure():
        raise failure
    done.result()


def _no_winner(result: Run) -> RunError:
    if any(trial.status == "running" for trial in result.trials):
        return RunError("Ray Tune lost a trial. The same command resumes it.")
    if failed := next((trial for trial in result.trials if trial.error), None):
        return RunError(f"Trial {failed.id} failed: {failed.error}")
    return RunError(
        "Training diverged in every trial: the loss or its gradient was not finite. Lower train.lr."
    )


def _explained(error: Exception, folder: Folder) -> OrchestratorError:
    if isinstance(error, InputError):
        return error
    logger.error("The run failed", exc_info=error)
    cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
    return RunError(f"{cause}\nDetails are in {folder.file(LOG)}.")
