"""The part that needs a cluster: prepare each job's data, then share the pool out until all have ended."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.cluster import connection as cluster
from orchestrator.cluster.node_checks import check_nodes, worker_env_for
from orchestrator.cluster.placement import place
from orchestrator.cluster.pool import JobHandle, Pool
from orchestrator.dataprep.cache import Prepared, ShardCache, fingerprint
from orchestrator.dataprep.inputs import Inputs, check_early, open_inputs
from orchestrator.dataprep.pipeline import prepare
from orchestrator.driver.job_runner import TICK_SECONDS, JobRunner, check_not_cancelled, explained
from orchestrator.driver.request import OnEnd, Request, naming
from orchestrator.driver.shared_pool import Backend
from orchestrator.process import first_interrupt_deferred
from orchestrator.reporting.console import data_lines
from orchestrator.reporting.progress import Progress
from orchestrator.run_folder.fingerprint import base_key
from orchestrator.run_folder.folder import read_identity, read_result
from workers.contract.protocol import WorkerJob
from workers.data.shards import Split
from workers.errors import InputError
from workers.sections.sweep import trial_count

_SMALL_DATA_BYTES = 2**22


def launch(
    requests: list[Request], backend: Backend, address: str | None, display: Progress, log: Path, end: OnEnd
) -> None:
    """Calls `end` for each job. An input error that shows before Ray starts is raised instead."""
    checked = [(request, _check(request, display)) for request in requests]
    display.stage("Starting Ray")
    pool = backend.start(address, log)
    bases = {request.folder: base_key(inputs.spec, request.contents) for request, inputs in checked}
    models = len(set(bases.values()))

    executions = []
    for request, inputs in checked:
        line = None
        try:
            spec, base = request.spec, bases[request.folder]
            grows = cluster.autoscales() if spec.compute.autoscale == "auto" else spec.compute.autoscale
            placement = place(spec.compute, base, cluster.nodes(), trial_count(spec.sweep), models, grows)
            each, none = placement.shape.per_worker, Split(request.folder, 0)
            check_nodes(spec, request.folder, worker_env := worker_env_for(spec))
            trials = request.folder / "trials"
            job = WorkerJob(inputs.spec, trials, none, none, 0, each.gpus > 0, each.cpus, base, worker_env)
            line = pool.open(job, placement)
            data = _data(request, inputs, backend, display, partial(_start_early, pool, line, requests))
            line.provide(replace(job, train=data.train, eval=data.eval, longest=data.longest))
            executions.append(JobRunner(request, inputs, data, line, display.of(request.folder), log))
        except BaseException as error:
            if line:
                line.close()
            if line and line.held and not backend.keep_warm:
                display.stage("Stopping the workers")
                pool.empty()
            if not isinstance(error, Exception):
                raise
            end(request.folder, explained(error, log))
    _run_together(executions, pool, backend, display, end)


def _check(request: Request, display: Progress) -> Inputs:
    identity = read_identity(request.folder)
    if identity:
        display.of(request.folder).note(f"Resuming {request.folder.path}.")
    with naming(request.spec, display.several):
        inputs = open_inputs(request.spec, identity.commit if identity else None)
        check_early(inputs, request.sources)
    return inputs


def _start_early(pool: Pool, line: JobHandle, requests: list[Request]) -> None:
    """Starts a lone job's groups beside its data, if that is little enough for the CPUs that they leave."""
    small = sum(source.size for source in requests[0].sources) <= _SMALL_DATA_BYTES
    taken = line.placement.shape.per_worker.cpus * line.placement.shape.workers * line.placement.groups
    if len(requests) == 1 and small and pool.is_cold and cluster.has_a_free_cpu(beyond=taken):
        pool.balance([line], keep_warm=True)


def _data(
    request: Request, inputs: Inputs, backend: Backend, display: Progress, meanwhile: Callable[[], None]
) -> Prepared:
    check_not_cancelled(request.folder)
    spec, begun = request.spec, read_result(request.folder)
    cache = ShardCache(
        spec.output, fingerprint(spec, request.contents, inputs.processor, inputs.encoder.limit)
    )
    # A run stays on the shards that it began with, though a later release may make more of the same files.
    data = (
        ShardCache(spec.output, begun.data.fingerprint).find() if begun and begun.data.fingerprint else None
    )
    if not (data := data or cache.find()):
        display.stage(f"Preparing the data{f' of {request.folder.name}' * display.several}")
        if not any(node.cpus for node in cluster.nodes()):
            display.of(request.folder).note("Waiting for the cluster to grow: it has no CPU for the data.")
        backend.free_a_cpu()
        meanwhile()
        data = prepare(spec.data, inputs.encoder, request.sources, cache, worker_env_for(spec))
    if begun and (begun.data.train_rows, begun.data.eval_rows) != (
        data.summary.train_rows,
        data.summary.eval_rows,
    ):
        raise InputError(
            f"{request.folder.path} began with {begun.data.train_rows:,} + {begun.data.eval_rows:,} rows, "
            f"but its files now give {data.summary.train_rows:,} + {data.summary.eval_rows:,}. "
            "Resume it with the release and tokenizer that began it, or choose another name."
        )
    for line in data_lines(data.summary, data.first_drops, request.sources):
        display.of(request.folder).note(line)
    check_not_cancelled(request.folder)
    return data


def _run_together(
    executions: list[JobRunner], pool: Pool, backend: Backend, display: Progress, end: OnEnd
) -> None:
    display.stage("")
    unreported = executions
    try:
        with first_interrupt_deferred() as interrupted:
            for execution in executions:
                execution.start(interrupted)
            while live := [execution for execution in executions if not execution.ending.done()]:
                for ended in (execution for execution in unreported if execution not in live):
                    end(ended.folder, ended.ending.result())
                unreported = live
                if interrupted.is_set():
                    display.stage("Stopping after this step, with a checkpoint (Ctrl-C again skips it)")
                pool.balance([execution.line for execution in live], backend.keep_warm)
                time.sleep(TICK_SECONDS)
            if not backend.keep_warm:
                pool.empty()
    except BaseException:
        backend.stop(wait=False)
        for execution in executions:
            execution.wait_for_record()
        raise
    for ended in unreported:  # only now, so that `cancel` returns once the devices are free
        end(ended.folder, ended.ending.result())
    if interrupted.is_set():
        raise KeyboardInterrupt
