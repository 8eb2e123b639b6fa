"""A submitted job's entry point. It takes no arguments, so nothing of the user's passes through a shell."""

import json
import sys
from pathlib import Path

from orchestrator.driver.outcomes import exit_code, print_outcomes
from orchestrator.driver.request import RunOutcome
from orchestrator.driver.session import run_all
from orchestrator.jobs.bundle import SPECS
from orchestrator.jobs.result_line import as_line
from orchestrator.run_folder.lock import Cancelled
from workers.errors import OrchestratorError


def main() -> int:
    files = sorted(Path(SPECS).iterdir())
    outcomes: list[RunOutcome]
    try:
        outcomes = run_all(files)
    except OrchestratorError as error:
        outcomes = [error] * len(files)
    except KeyboardInterrupt:
        outcomes = [Cancelled("The job was stopped. Submit it again to resume.")] * len(files)
    print(as_line(outcomes), flush=True)
    print_outcomes([json.loads(file.read_bytes())["name"] for file in files], outcomes, True, as_json=False)
    return exit_code(outcomes)


if __name__ == "__main__":
    sys.exit(main())
