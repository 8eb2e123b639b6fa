"""How jobs ended: in words or JSON, and as an exit status."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from orchestrator import text
from orchestrator.driver.request import RunOutcome
from orchestrator.reporting.console import print_run, print_runs
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from workers.errors import InputError, OrchestratorError

NOT_PUBLISHED = 3  # the run is finished, but a push or a registration failed
INTERRUPTED = 130


def exit_code(outcomes: Sequence[RunOutcome]) -> int:
    errors = [outcome for outcome in outcomes if isinstance(outcome, OrchestratorError)]
    if not all(isinstance(error, InputError | Cancelled) for error in errors):
        return 1
    if any(isinstance(error, InputError) for error in errors):
        return 2
    if errors:
        return INTERRUPTED
    if any(isinstance(outcome, Run) and outcome.publish_errors for outcome in outcomes):
        return NOT_PUBLISHED
    return 0


def _as_dict(name: str, outcome: RunOutcome) -> dict[str, Any]:
    if isinstance(outcome, Run):
        return outcome.to_dict()
    status = "interrupted" if isinstance(outcome, Cancelled) else "failed"
    return {"name": name, "status": status, "error": str(outcome)}


def print_outcomes(names: list[str], outcomes: Sequence[RunOutcome], several: bool, as_json: bool) -> None:
    runs = [outcome for outcome in outcomes if isinstance(outcome, Run)]
    if as_json:
        results = list(map(_as_dict, names, outcomes))
        print(json.dumps(results if several else results[0], indent=2))
    else:
        console = text.console(sys.stdout)
        for run in runs:
            print_run(console, run)
        if len(runs) > 1:
            console.line()
            print_runs(console, runs)
    for name, outcome in zip(names, outcomes, strict=True):
        if isinstance(outcome, OrchestratorError):
            print(text.printable(f"\n{name}: {outcome}"), file=sys.stderr)
