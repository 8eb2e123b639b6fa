"""Submits specs to a cluster's job server, and follows them there."""

import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.dataprep.in_memory import spec_with_rows
from orchestrator.driver.outcomes import INTERRUPTED
from orchestrator.driver.request import RunOutcome
from orchestrator.jobs.bundle import MAX_BYTES, Bundle
from orchestrator.jobs.result_line import RESULT_PREFIX, from_log
from orchestrator.process import temporary_env
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.specs import SpecLike, load_spec
from orchestrator.specs.yaml_file import read_document
from workers.errors import InputError, OrchestratorError, RunError, first_line
from workers.secrets import has_password, is_secret
from workers.spec import Spec
from workers.storage import is_remote

if TYPE_CHECKING:
    from ray.job_submission import JobDetails, JobSubmissionClient

RuntimeEnv = Mapping[str, Any] | str | os.PathLike[str] | None

_ENTRY_POINT = "exec python -m orchestrator.jobs"
_TIME_TO_CHECKPOINT = {"RAY_JOB_STOP_WAIT_TIME_S": "600"}  # Ray would kill the driver after 3 s
_STATUSES = {"PENDING": "pending", "RUNNING": "running", "SUCCEEDED": "finished", "STOPPED": "interrupted"}
_POLL_SECONDS = 2
_OUTAGE_SECONDS = 60


class _JobServerDown(RunError):
    """The job server did not answer."""


@dataclass(frozen=True)
class Job:
    """A job on a cluster. Get one from `orchestrator.submit` or `orchestrator.open_job`."""

    id: str
    url: str

    def status(self) -> str:
        """Returns pending, running, finished, failed or interrupted."""
        info = self._info()
        stopped = info.status == "FAILED" and info.driver_exit_code == INTERRUPTED
        return "interrupted" if stopped else _STATUSES.get(info.status.value, "failed")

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
        with _explaining_errors(self.url):
            stopped = bool(self._client.stop_job(self.id))
        follow(self)
        return stopped

    def __getstate__(self) -> dict[str, str]:
        return {"id": self.id, "url": self.url}

    @cached_property
    def _client(self) -> "JobSubmissionClient":
        return _connect(self.url)

    def _info(self) -> "JobDetails":
        with _explaining_errors(self.url):
            return self._client.get_job_info(self.id)

    def _log(self) -> str:
        with _explaining_errors(self.url):
            return str(self._client.get_job_logs(self.id))


def submit(spec: SpecLike, *, url: str, data: Any = None, runtime_env: RuntimeEnv = None) -> Job:
    """Sends a job to the Ray cluster whose dashboard is at `url`, and returns without waiting for it.

    The spec's small local files and this package go with it. `data` is as for `run`. `runtime_env` is Ray's,
    as a dict or a file. Secrets are not sent: the job has those of the head node's environment.
    """
    if data is None:
        return submit_all([load_spec(spec)], url, runtime_env)
    with tempfile.TemporaryDirectory() as scratch:
        with_rows = spec_with_rows(spec, data, scratch)
        if Path(str(with_rows.data.train)).stat().st_size > MAX_BYTES * 0.9:
            raise InputError("data is too large to send. Write it to s3://, and name that in data.train.")
        return submit_all([with_rows], url, runtime_env)


def open_job(id: str, *, url: str) -> Job:
    """Opens a job that was submitted earlier, by any process."""
    job = Job(id, url)
    job.status()
    return job


def submit_all(specs: list[Spec], url: str, runtime_env: RuntimeEnv) -> Job:
    environment, bundle = _environment(runtime_env, specs), Bundle(specs)
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", specs[0].name).strip("-")[:40] or "run"
    job = Job(f"{name}-{uuid.uuid4().hex[:8]}", url)
    with tempfile.TemporaryDirectory() as scratch, _explaining_errors(url):
        bundle.write(archive := Path(scratch, "job.zip"))
        environment["working_dir"] = str(archive)
        job._client.submit_job(entrypoint=_ENTRY_POINT, submission_id=job.id, runtime_env=environment)
    for path in dict.fromkeys(bundle.left):
        print(f"{path} was not sent, so the cluster must have it at that path.", file=sys.stderr)
    for output in dict.fromkeys(spec.output for spec in specs if not is_remote(spec.output)):
        print(f"The results will be in {output} on the cluster's disk.", file=sys.stderr)
    return job


def follow(
    job: Job, specs: int = 1, echo: TextIO | None = None, timeout: float | None = None
) -> list[RunOutcome]:
    """Waits for the job's end, through short outages. `echo` gets its progress."""
    started = answered = time.monotonic()
    shown = 0
    while True:
        try:
            ended = (status := job.status()) not in ("pending", "running")
            log = job._log() if echo or ended else ""
        except _JobServerDown as error:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise RunError(f"{error} The job {job.id} may still be running.") from None
        else:
            answered = time.monotonic()
            if echo:
                before, has_result, _ = log.partition(RESULT_PREFIX)
                progress = before if has_result else log[: log.rfind("\n") + 1]  # whole lines only
                print(progress[shown:], end="", file=echo, flush=True)
                shown = max(shown, len(progress))
            if ended:
                return from_log(log) or [_without_a_result(job, status)] * specs
        if timeout is not None and time.monotonic() - started >= timeout:
            raise TimeoutError(f"{job.id} has not ended after {timeout:g} s.")
        time.sleep(_POLL_SECONDS)


def _without_a_result(job: Job, status: str) -> OrchestratorError:
    if status == "interrupted":
        return Cancelled(f"{job.id} was stopped. Submit it again to resume.")
    lines = str(job._info().message).strip().splitlines()
    cause = "\n".join(dict.fromkeys([lines[0].partition(", last available")[0], *lines[1:][-3:]]))
    return RunError(f"{job.id} ended without a result. Submitted again, it resumes. Ray says: {cause}")


def _environment(given: RuntimeEnv, specs: list[Spec]) -> dict[str, Any]:
    is_file = isinstance(given, str | os.PathLike)
    environment = dict(read_document(Path(given)).tree if is_file else given or {})  # type: ignore[arg-type]
    if "working_dir" in environment:
        raise InputError("The runtime environment has working_dir, which is the job's own. Use py_modules.")
    own = environment.get("env_vars") or {}
    if not isinstance(own, Mapping):
        raise InputError("The runtime environment's env_vars is no mapping. Write it as NAME: value.")
    webhooks = {hook.url_env for spec in specs for hook in spec.hooks}
    secrets = [name for name in own if is_secret(name) or name in webhooks]
    secrets += [name for name, value in (environment | dict(own)).items() if has_password(str(value))]
    if secrets:
        raise InputError(
            f"The runtime environment has a secret in {secrets[0]}, which Ray would store with the job and "
            "write to its logs. Set it in the nodes' own environment."
        )
    return environment | {"env_vars": _TIME_TO_CHECKPOINT | dict(own)}


def _connect(url: str) -> "JobSubmissionClient":
    if has_password(url) or not re.match(r"https?://[^/]", url):
        raise InputError("url must be the Ray dashboard's, such as http://127.0.0.1:8265, with no password.")
    from ray.job_submission import JobSubmissionClient

    from orchestrator.cluster.ray_compat import quiet_job_uploads

    quiet_job_uploads()
    with temporary_env({"RAY_API_SERVER_ADDRESS": url}):  # Ray prefers the variable to the argument
        return JobSubmissionClient(url)


@contextmanager
def _explaining_errors(url: str) -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    from orchestrator.cluster.ray_compat import is_unknown_job

    try:
        yield
    except AuthenticationError:
        fix = "Set RAY_AUTH_TOKEN to the cluster's, or RAY_AUTH_MODE=disabled if it has none."
        raise InputError(f"{url} wants another token. {fix}") from None
    except (ValueError, TypeError) as error:
        fix = "Check the URL and the runtime environment."
        raise InputError(f"Ray refuses the job ({first_line(error)}). {fix}") from None
    except (OSError, RuntimeError) as error:
        if is_unknown_job(error):
            raise InputError(f"{url} has no such job. `ray job list` shows those that it has.") from None
        cause = first_line(error)[:200]
        raise _JobServerDown(f"Ray Jobs does not answer at {url} ({cause}). Check the URL.") from None
