"""Submits specs to a cluster's job server, and follows them there."""

import asyncio
import math
import re
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.dataprep.in_memory import spec_with_rows
from orchestrator.driver.outcomes import INTERRUPTED, NOT_PUBLISHED
from orchestrator.driver.request import RunOutcome
from orchestrator.jobs.bundle import MAX_BYTES, Bundle
from orchestrator.jobs.outputs import check_output, check_registry
from orchestrator.jobs.result_line import RESULT_PREFIX, from_log
from orchestrator.jobs.runtime_env import RuntimeEnv, load_runtime_env
from orchestrator.jobs.server import SILENCE_SECONDS, JobServer, JobServerDown
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.specs import SpecLike, load_spec
from workers.errors import InputError, OrchestratorError, RunError
from workers.spec import Spec

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

_ENTRY_POINT = "exec python -m orchestrator.jobs"
_STATUSES = {"PENDING": "pending", "RUNNING": "running", "SUCCEEDED": "finished", "STOPPED": "interrupted"}
_FAILED_STATUSES = {INTERRUPTED: "interrupted", NOT_PUBLISHED: "finished"}  # by the driver's exit status
_UNDER_WAY = ("pending", "running")
_POLL_SECONDS = 2
_OUTAGE_SECONDS = 60
_SUBMIT_SECONDS = 120  # the server answers once it has found a node for the driver


@dataclass(frozen=True)
class Job:
    """A job on a cluster. Get one from `orchestrator.submit` or `orchestrator.open_job`."""

    id: str
    url: str

    def status(self) -> str:
        """Returns pending, running, finished, failed or interrupted."""
        return _status(self._info())

    def logs(self) -> str:
        """Returns what the job has printed so far."""
        before, _, rest = self._log().partition(RESULT_PREFIX)
        return before + rest.partition("\n")[2]

    def wait(self, timeout: float | None = None) -> Run:
        """Waits for the job's result. Raises as `run` does, and `TimeoutError` after `timeout` seconds."""
        outcomes = follow(self, timeout=timeout)
        for outcome in outcomes:
            if isinstance(outcome, OrchestratorError):
                raise outcome
        if len(outcomes) > 1:
            raise InputError(f"{self.id} ran {len(outcomes)} specs. Open each with orchestrator.open_run.")
        assert isinstance(outcomes[0], Run)
        return outcomes[0]

    def cancel(self) -> bool:
        """Stops the job, and waits until it has checkpointed. Returns whether it was under way."""
        with self._server.client() as client:
            stopped = bool(client.stop_job(self.id))
        follow(self)
        return stopped

    def __getstate__(self) -> dict[str, str]:
        return {"id": self.id, "url": self.url}

    @cached_property
    def _server(self) -> JobServer:
        return JobServer(self.url)

    def _info(self, timeout: float = SILENCE_SECONDS) -> "JobDetails":
        with self._server.client(timeout) as client:
            return client.get_job_info(self.id)

    def _log(self, timeout: float = SILENCE_SECONDS) -> str:
        with self._server.client(timeout) as client:
            return str(client.get_job_logs(self.id))


def submit(spec: SpecLike, *, url: str, data: Any = None, runtime_env: RuntimeEnv = None) -> Job:
    """Sends a job to the Ray cluster whose dashboard is at `url`, and returns without waiting for it.

    The spec's small local files and this package go with it. `data` is as for `run`. `runtime_env` is Ray's,
    as a dict or a file. Secrets are not sent: the job has those of the head node's environment.
    """
    with tempfile.TemporaryDirectory() as scratch:
        loaded = load_spec(spec) if data is None else spec_with_rows(spec, data, scratch)
        if data is not None and Path(str(loaded.data.train)).stat().st_size > MAX_BYTES * 0.9:
            raise InputError("data is too large to send. Write it to s3://, and name that in data.train.")
        check_output(spec)
        return submit_all([loaded], url, runtime_env)


def open_job(id: str, *, url: str) -> Job:
    """Opens a job that was submitted earlier, by any process."""
    job = Job(id, url)
    job.status()
    return job


def submit_all(specs: list[Spec], url: str, runtime_env: RuntimeEnv) -> Job:
    """Submits specs as one job. Each must have passed `check_output`."""
    environment, bundle = load_runtime_env(runtime_env, specs), Bundle(specs)
    for spec in specs:
        check_registry(spec, environment["env_vars"])
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", specs[0].name).strip("-")[:40] or "run"
    job = Job(f"{name}-{uuid.uuid4().hex[:8]}", url)
    job._server.check_version()
    with tempfile.TemporaryDirectory() as scratch:
        bundle.write(archive := Path(scratch, "job.zip"))
        environment["working_dir"] = str(archive)
        with job._server.client(_SUBMIT_SECONDS) as client:
            client.submit_job(entrypoint=_ENTRY_POINT, submission_id=job.id, runtime_env=environment)
    for path in dict.fromkeys(bundle.left):
        print(f"{path} was not sent, so the cluster must have it at that path.", file=sys.stderr)
    return job


def follow(
    job: Job, specs: int = 1, echo: TextIO | None = None, timeout: float | None = None
) -> list[RunOutcome]:
    """Waits for the job's end, through short outages. `echo` gets its progress."""
    answered = time.monotonic()
    deadline = math.inf if timeout is None else answered + timeout
    progress = _Echo(echo) if echo else None

    def patience() -> float:
        return min(SILENCE_SECONDS, max(1, deadline - time.monotonic()))

    while True:
        try:
            info = job._info(patience())
            if _status(info) not in _UNDER_WAY:
                log = job._log(patience())
                if progress:
                    progress.show_rest(log)
                return from_log(log) or [_without_a_result(job, info)] * specs
            if progress and not progress.is_whole:
                asyncio.run(_stream(job, progress))
            answered = time.monotonic()
        except JobServerDown as error:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise RunError(f"{error} The job {job.id} may still be running.") from None
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"{job.id} has not ended after {timeout:g} s.")
        time.sleep(min(_POLL_SECONDS, left))


class _Echo:
    """Prints a log up to its result, each line once, though every new stream starts from the top."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._shown = file, 0
        self.is_whole = False

    def show(self, start: int, text: str) -> None:
        """Prints what is new in `text`, which begins `start` characters into the log."""
        print(text[max(0, self._shown - start) :], end="", file=self._file, flush=True)
        self._shown = max(self._shown, start + len(text))

    def show_rest(self, log: str) -> None:
        self.show(0, log.partition(RESULT_PREFIX)[0])


async def _stream(job: Job, progress: _Echo) -> None:
    """Echoes the log as Ray streams it, until the stream breaks, or the job ends or does not answer."""
    from aiohttp import ClientError

    with job._server.client() as client:
        chunks = client.tail_job_logs(job.id)

    async def copy() -> None:
        start, unended = 0, ""
        with suppress(ClientError, OSError, RuntimeError):
            async for chunk in chunks:
                lines, newline, unended = (unended + chunk).rpartition("\n")
                before, has_result, _ = f"\n{lines}{newline}".partition(RESULT_PREFIX)
                progress.show(start, before[1:])
                if has_result:
                    progress.is_whole = True
                    return
                start += len(lines + newline)

    copying = asyncio.create_task(copy())
    with suppress(JobServerDown):
        while not copying.done() and job.status() in _UNDER_WAY:
            await asyncio.wait([copying], timeout=_POLL_SECONDS)


def _status(info: "JobDetails") -> str:
    return _STATUSES.get(info.status.value) or _FAILED_STATUSES.get(info.driver_exit_code or 0, "failed")


def _without_a_result(job: Job, info: "JobDetails") -> OrchestratorError:
    if _status(info) == "interrupted":
        return Cancelled(f"{job.id} was stopped. Submit it again to resume.")
    lines = str(info.message).strip().splitlines()
    cause = "\n".join(dict.fromkeys([lines[0].partition(", last available")[0], *lines[1:][-3:]]))
    return RunError(f"{job.id} ended without a result. Submitted again, it resumes. Ray says: {cause}")
