"""The command that compares two models."""

from typing import Annotated

from typer import Argument, Option

from orchestrator import compare_runs
from orchestrator.cli.common import (
    DataOverrides,
    Json,
    RowsOption,
    Trust,
    exit_codes,
    print_report,
    spinner,
)
from orchestrator.cli.evaluate import RowsOutput
from orchestrator.specs import parse_overrides

_MODEL = "A run, an adapter or model folder, or a Hub id."


def compare_command(
    a: Annotated[str, Argument(metavar="A", help=_MODEL)],
    b: Annotated[str, Argument(metavar="B", help=_MODEL)],
    overrides: DataOverrides = None,
    data: Annotated[str | None, Option(metavar="FILE", help="By default, both runs' held-out rows.")] = None,
    rows: RowsOption = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The score that decides; by default, the runs' own.")
    ] = None,
    output: RowsOutput = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Say which of two models is better, on rows that neither was trained on."""
    with exit_codes(), spinner("Comparing"):
        report = compare_runs(
            a,
            b,
            data=data,
            rows=rows,
            metric=metric,
            output=output,
            overrides=parse_overrides(overrides or []),
            trust_remote_code=trust,
        )
    print_report(report, as_json)
