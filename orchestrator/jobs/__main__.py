"""A submitted job's entry point. It takes no arguments, so nothing of the user's passes through a shell."""

import json
import sys
from pathlib import Path

import orchestrator
from orchestrator.driver.outcomes import exit_code, print_endings
from orchestrator.driver.request import RunOutcome
from orchestrator.jobs.bundle import SPECS
from orchestrator.jobs.result_line import as_line
from orchestrator.run_folder.lock import Cancelled


def main() -> int:
    files = sorted(Path(SPECS).iterdir())
    endings: list[RunOutcome]
    try:
        endings = orchestrator.run_all(files)
    except orchestrator.OrchestratorError as error:
        endings = [error] * len(files)
    except KeyboardInterrupt:
        endings = [Cancelled("The job was stopped. Submit it again to resume.")] * len(files)
    print(as_line(endings), flush=True)
    print_endings([json.loads(file.read_bytes())["name"] for file in files], endings, True, as_json=False)
    return exit_code(endings)


if __name__ == "__main__":
    sys.exit(main())
