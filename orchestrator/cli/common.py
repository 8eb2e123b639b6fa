"""The arguments and exit statuses that commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import orchestrator
from orchestrator import text
from orchestrator.driver.outcomes import INTERRUPTED, exit_code

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file.", show_default=False)]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="Its folder or name.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.", show_default=False),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@contextmanager
def exit_codes(interrupted: str = "Interrupted.") -> Iterator[None]:
    try:
        yield
    except orchestrator.OrchestratorError as error:
        print(text.printable(str(error)), file=sys.stderr)
        raise typer.Exit(exit_code([error])) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


def quieten_the_hub() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
