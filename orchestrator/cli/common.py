"""The arguments, exit statuses and output that commands share."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import orchestrator
from orchestrator.driver.outcomes import INTERRUPTED, exit_code
from orchestrator.reporting.progress import Progress
from orchestrator.text import printable

SpecFile = Annotated[Path, Argument(metavar="SPEC", help="A YAML or JSON file.")]
RunFolder = Annotated[str, Argument(metavar="RUN", help="Its folder or name.")]
KeyValues = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
RunOrModel = Annotated[str, Argument(metavar="RUN", help="A run, an adapter or model folder, or a Hub id.")]
DataOverrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.prompt=text.")
]
DataOption = Annotated[str | None, Option(metavar="FILE", help="By default, the run's held-out rows.")]
RowsOption = Annotated[int | None, Option(min=1, help="Score a seeded sample of this many.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let the model's own code run.")]


@contextmanager
def exit_codes(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Turns our errors and Ctrl-C into a message on standard error and an exit status."""
    try:
        yield
    except orchestrator.OrchestratorError as error:
        print(printable(str(error)), file=sys.stderr)
        raise Exit(exit_code([error])) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise Exit(INTERRUPTED) from None


def quiet_hub() -> None:
    """Turns off the Hugging Face libraries' bars, warnings and telemetry. They read these on import."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@contextmanager
def spinner(stage: str) -> Iterator[None]:
    """Shows a spinner, and keeps standard output for the result, though some libraries log to it."""
    quiet_hub()
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr), Progress(sys.stderr, enabled=sys.stderr.isatty()) as progress:
            progress.stage(stage)
            yield
    finally:
        logging.disable(logging.NOTSET)


def print_report(report: Any, as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else repr(report))
