"""A job's outcomes as one line of its log, which is all that Ray Jobs gives back to a client."""

import json
from collections.abc import Sequence
from typing import Any

from orchestrator.driver.request import RunOutcome
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from orchestrator.run_folder.result import run_from_dict
from workers.errors import InputError, OrchestratorError, RunError

FORMAT = 1
RESULT_PREFIX = "\nResult for the client: "
_ERRORS: dict[str, type[OrchestratorError]] = {"input": InputError, "cancelled": Cancelled, "run": RunError}


def as_line(outcomes: Sequence[RunOutcome]) -> str:
    return RESULT_PREFIX + json.dumps({"format": FORMAT, "endings": list(map(_encode, outcomes))})


def from_log(log: str) -> list[RunOutcome] | None:
    """Reads the outcomes back. None if the driver did not get as far as writing the line."""
    try:
        content = json.loads(log.partition(RESULT_PREFIX)[2].partition("\n")[0])
    except ValueError:
        return None
    if content["format"] > FORMAT:
        raise InputError("This job was submitted by a later release. Upgrade lora-orchestrator.")
    return list(map(_decode, content["endings"]))


def _encode(outcome: RunOutcome) -> dict[str, Any]:
    if isinstance(outcome, Run):
        return {"run": outcome.to_dict()}
    kind = next((name for name, error_type in _ERRORS.items() if isinstance(outcome, error_type)), "run")
    return {"error": str(outcome), "kind": kind}


def _decode(entry: dict[str, Any]) -> RunOutcome:
    if "run" in entry:
        return Run.of(run_from_dict(entry["run"], entry["run"]["path"]))
    return _ERRORS[entry["kind"]](entry["error"])
