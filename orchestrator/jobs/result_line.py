"""A job's endings as one line of its log, which is all that Ray Jobs gives back to a client."""

import json
from collections.abc import Sequence

from orchestrator.driver.request import RunOutcome
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.run_folder.result import run_from_dict
from workers.errors import InputError, OrchestratorError, RunError

FORMAT = 1
MARK = "\nResult for the client: "
_ERRORS: dict[str, type[OrchestratorError]] = {"input": InputError, "cancelled": Cancelled, "run": RunError}


def as_line(endings: Sequence[RunOutcome]) -> str:
    written = [
        {"run": ending.to_dict()}
        if isinstance(ending, Run)
        else {
            "error": str(ending),
            "kind": next((name for name, kind in _ERRORS.items() if isinstance(ending, kind)), "run"),
        }
        for ending in endings
    ]
    return MARK + json.dumps({"format": FORMAT, "endings": written})


def from_log(log: str) -> list[RunOutcome] | None:
    """None if the driver did not get as far as writing the line."""
    try:
        content = json.loads(log.partition(MARK)[2].partition("\n")[0])
    except ValueError:
        return None
    if content["format"] > FORMAT:
        raise InputError("This job was submitted by a later release. Upgrade lora-orchestrator.")
    return [
        Run.of(run_from_dict(one["run"], one["run"]["path"]))
        if "run" in one
        else _ERRORS[one["kind"]](one["error"])
        for one in content["endings"]
    ]
