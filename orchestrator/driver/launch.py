"""The part of `run` that needs a cluster: place each job, prepare its data, and run all on one pool."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from pathlib import Path

from orchestrator.cluster import connection as cluster
from orchestrator.cluster.gpus import gpu_note
from orchestrator.cluster.node_checks import check_nodes, worker_env_for
from orchestrator.cluster.placement import Placement
from orchestrator.cluster.pool import JobAllocation, Pool
from orchestrator.dataprep.cache import Prepared, ShardCache, fingerprint
from orchestrator.dataprep.eval_sets import EncodedSet
from orchestrator.dataprep.inputs import Inputs, check_early, check_settings, open_inputs
from orchestrator.dataprep.pipeline import prepare
from orchestrator.dataprep.unchanged import unchanged
from orchestrator.driver.eval_sets import encode_missing_sets
from orchestrator.driver.job_runner import TICK_SECONDS, JobRunner, user_error
from orchestrator.driver.placing import Placer, gpus_line
from orchestrator.driver.request import Request, RunOutcome, naming_errors
from orchestrator.driver.shared_pool import shared_pool
from orchestrator.preflight.footprint import Footprint
from orchestrator.process import first_interrupt_deferred
from orchestrator.reporting.console import data_lines, unscored_lines
from orchestrator.reporting.progress import Progress
from orchestrator.run_folder.fingerprint import base_key, data_digests
from orchestrator.run_folder.folder import read_identity, read_result
from orchestrator.run_folder.lock import check_not_cancelled
from orchestrator.run_folder.trained_rows import has_same_split, history_notes, history_of
from workers.contract.protocol import WorkerJob
from workers.data.shards import Split
from workers.errors import InputError

OnEnd = Callable[[Request, RunOutcome], None]

_SMALL_DATA_BYTES = 2**22
_RESULT_FILE_SECONDS = 5  # for a job to write its result, when the driver must stop at once


def launch(jobs: list[Request], address: str | None, progress: Progress, log: Path, on_end: OnEnd) -> None:
    """Runs the jobs, and calls `on_end` for each. An input error that shows before Ray starts is raised."""
    checked = [(request, *_open_inputs(request, progress)) for request in jobs]
    progress.stage("Starting Ray")
    pool = shared_pool().start(address, log)
    models = len({base_key(inputs.spec, request.contents) for request, inputs, _ in checked})

    runners = []
    for request, inputs, sets in checked:
        allocation, spec, note = None, request.spec, progress.of(request.folder).note
        try:
            if line := gpu_note(spec.compute, cluster.nodes()):
                note(line)
            base = base_key(inputs.spec, request.contents)
            placer = Placer(pool, inputs, Footprint(inputs.spec), base, len(jobs), models)
            settled = placer.before_data(request.sources)
            check_nodes(spec, request.folder, worker_env_for(spec))
            allocation = _add_job(pool, request, inputs, settled) if settled else None
            data = _find_or_prepare(request, inputs, progress, partial(_prewarm, pool, allocation, jobs))
            placement = placer.with_data(data, settled)
            allocation = allocation or _add_job(pool, request, inputs, placement)
            if line := gpus_line(placement):
                note(line)
            allocation.provide_data(data.train, data.eval, data.longest, data.labels)
            runners.append(
                JobRunner(request, inputs, data, allocation, progress.of(request.folder), log, sets)
            )
        except BaseException as error:
            if allocation:
                allocation.close()
            if allocation and allocation.held and not shared_pool().keep_warm:
                progress.stage("Stopping the workers")
                pool.drain()
            if not isinstance(error, Exception):
                raise
            on_end(request, user_error(error, log))
    _run_together(runners, pool, progress, on_end)


def _open_inputs(request: Request, progress: Progress) -> tuple[Inputs, list[EncodedSet]]:
    if identity := read_identity(request.folder):
        progress.of(request.folder).note(f"Resuming {request.folder.path}.")
    with naming_errors(request.spec, progress.several):
        inputs = open_inputs(identity.pinned(request.spec) if identity else request.spec)
        if _stored_shards(request):  # so its files are not read again
            check_settings(inputs.spec)
        else:
            check_early(inputs, request.sources)
        return inputs, encode_missing_sets(request, inputs)


def _stored_shards(request: Request) -> Prepared | None:
    """A run stays on the shards that it began with, though a later release may make others of its files."""
    stored = read_result(request.folder)
    return ShardCache(request.spec.output, stored.data.fingerprint).find() if stored else None


def _add_job(pool: Pool, request: Request, inputs: Inputs, placement: Placement) -> JobAllocation:
    """Opens the job's queue. Only the workers' spec has `auto` resolved, so another machine chooses anew."""
    group, worker = placement.resources, placement.resources.per_worker
    spec = inputs.spec.with_params({"compute.workers": group.workers, "compute.strategy": group.strategy})
    base, worker_env = base_key(spec, request.contents), worker_env_for(request.spec)
    trials, no_rows = request.folder / "trials", Split(request.folder, 0)
    job = WorkerJob(spec, trials, no_rows, no_rows, 0, worker.gpus > 0, worker.cpus, base, worker_env)
    return pool.add_job(job, placement)


def _find_or_prepare(
    request: Request, inputs: Inputs, progress: Progress, before_preparing: Callable[[], None]
) -> Prepared:
    check_not_cancelled(request.folder)
    spec, note = request.spec, progress.of(request.folder).note
    stored = read_result(request.folder)
    history = history_of(spec, request.folder, stored.data if stored else None)
    key = fingerprint(spec, request.contents, inputs.processor, inputs.encoder.limit, history)
    cache, sources = ShardCache(spec.output, key), request.sources
    if not (data := _stored_shards(request) or cache.find()):
        stage = "Preparing the data" + (f" of {request.folder.name}" if progress.several else "")
        progress.stage(stage)
        if not any(node.cpus for node in cluster.nodes()):
            note("Waiting for the cluster to grow: it has no CPU for the data.")
        shared_pool().free_a_cpu()
        before_preparing()
        data = prepare(
            spec.data,
            inputs.encoder,
            sources,
            cache,
            worker_env_for(spec),
            history,
            reading=unchanged(sources, request.contents, partial(data_digests, spec, sources)),
            report=lambda message: progress.stage(f"{stage}: {message}"),
        )
    if stored and not has_same_split(request.folder, stored.data, data.summary, data.split):
        before, now = (f"{rows.train_rows:,} + {rows.eval_rows:,}" for rows in (stored.data, data.summary))
        raise InputError(
            f"{request.folder.path} began with {before} rows, but its files now give "
            f"{'others' if now == before else now}. "
            "Resume it with the release and tokenizer that began it, or choose another name."
        )
    lines = [*data_lines(data.summary, data.first_drops, sources), *unscored_lines(data.summary, spec)]
    for line in (*lines, *data.notes, *history_notes(spec, history)):
        note(line)
    check_not_cancelled(request.folder)
    return data


def _prewarm(pool: Pool, allocation: JobAllocation | None, requests: list[Request]) -> None:
    """Starts a lone job's groups early, if its data is small enough for the CPUs that they leave."""
    if not allocation:  # its size depends on the data
        return
    is_small = sum(source.size for source in requests[0].sources) <= _SMALL_DATA_BYTES
    group = allocation.placement.resources
    cpus = group.per_worker.cpus * group.workers * allocation.placement.groups
    if len(requests) == 1 and is_small and not pool.groups and cluster.has_a_free_cpu(beyond=cpus):
        pool.balance([allocation], keep_warm=True)


def _run_together(runners: list[JobRunner], pool: Pool, progress: Progress, on_end: OnEnd) -> None:
    """Runs each job on a thread of its own, and balances the pool among them until all have ended."""
    progress.stage("")
    unreported = runners
    try:
        with first_interrupt_deferred() as interrupted:
            for runner in runners:
                runner.start(interrupted)
            while running := [runner for runner in runners if not runner.outcome.done()]:
                for ended in (runner for runner in unreported if runner not in running):
                    on_end(ended.request, ended.outcome.result())
                unreported = running
                if interrupted.is_set():
                    progress.stage("Stopping after this step, with a checkpoint (Ctrl-C again skips it)")
                pool.balance([runner.allocation for runner in running], shared_pool().keep_warm)
                time.sleep(TICK_SECONDS)
            if not shared_pool().keep_warm:
                pool.drain()
    except BaseException:
        shared_pool().stop(wait=False)
        for runner in runners:
            wait([runner.outcome], _RESULT_FILE_SECONDS)
        raise
    for ended in unreported:  # only now, so that `cancel` returns once the devices are free
        on_end(ended.request, ended.outcome.result())
    if interrupted.is_set():
        raise KeyboardInterrupt
