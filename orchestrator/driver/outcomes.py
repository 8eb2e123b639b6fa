"""How jobs ended: in words or JSON, and as an exit status."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from orchestrator import text
from orchestrator.driver.request import RunOutcome
from orchestrator.reporting import console as summary
from orchestrator.results import Run
from orchestrator.run_folder.lock import Cancelled
from workers.errors import InputError, OrchestratorError

INTERRUPTED = 130


def exit_code(outcomes: Sequence[RunOutcome]) -> int:
    errors = (outcome for outcome in outcomes if isinstance(outcome, OrchestratorError))
    codes = (
        2 if isinstance(e, InputError) else INTERRUPTED if isinstance(e, Cancelled) else 1 for e in errors
    )
    return min(codes, default=0)


def as_dict(name: str, outcome: RunOutcome) -> dict[str, Any]:
    if isinstance(outcome, Run):
        return outcome.to_dict()
    status = "interrupted" if isinstance(outcome, Cancelled) else "failed"
    return {"name": name, "status": status, "error": str(outcome)}


def print_outcomes(names: list[str], outcomes: Sequence[RunOutcome], several: bool, as_json: bool) -> None:
    runs = [outcome for outcome in outcomes if isinstance(outcome, Run)]
    if as_json:
        results = list(map(as_dict, names, outcomes))
        print(json.dumps(results if several else results[0], indent=2))
    else:
        console = text.console(sys.stdout)
        for run in runs:
            summary.print_run(console, run)
        if len(runs) > 1:
            console.line()
            summary.print_runs(console, runs)
    for name, outcome in zip(names, outcomes, strict=True):
        if isinstance(outcome, OrchestratorError):
            print(text.printable(f"\n{name}: {outcome}"), file=sys.stderr)


print_endings = print_outcomes
