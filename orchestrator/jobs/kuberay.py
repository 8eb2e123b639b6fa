"""A KubeRay job's entry point: `python -m orchestrator.jobs.kuberay SPEC...`.

KubeRay retries each FAILED job on a new cluster, whatever its exit status. So a job that a retry could not
help, or would wrongly resume, has Ray stop it: a STOPPED job stays ended.
"""

import signal
import sys
import time
from pathlib import Path

from orchestrator.driver.outcomes import INTERRUPTED, exit_code, print_outcomes
from orchestrator.driver.request import RunOutcome
from orchestrator.driver.session import run_all
from orchestrator.jobs.outputs import check_output
from orchestrator.run_folder.lock import Cancelled
from orchestrator.specs import list_specs, load_spec
from workers.errors import InputError, OrchestratorError

_STOP_SECONDS = 60


def main(arguments: list[str]) -> int:
    names = ["The job"]
    outcomes: list[RunOutcome]
    try:
        files = list_specs(list(map(Path, arguments)))
        specs = list(map(load_spec, files))
        for file in files:
            check_output(file)
        names, outcomes = [spec.name for spec in specs], run_all(specs)
    except OrchestratorError as error:
        outcomes = [error]
    except KeyboardInterrupt:  # `ray job stop`, which stays ended, or an eviction, which should not
        return INTERRUPTED
    print_outcomes(names, outcomes, True, as_json=False)
    if _must_stay_ended(outcomes):
        _stop_this_job()
    return exit_code(outcomes)


def _must_stay_ended(outcomes: list[RunOutcome]) -> bool:
    """Whether a run was cancelled, or wrong input is all that failed."""
    cancelled = any(isinstance(outcome, Cancelled) for outcome in outcomes)
    return cancelled or exit_code(outcomes) == exit_code([InputError()])


def _stop_this_job() -> None:
    from ray.job_submission import JobSubmissionClient

    from orchestrator.cluster.ray_compat import own_submission_id

    print("Stopping the job, so that KubeRay does not retry it.", flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    JobSubmissionClient().stop_job(own_submission_id())
    time.sleep(_STOP_SECONDS)  # until Ray's SIGTERM; an earlier exit would count as a failure


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
