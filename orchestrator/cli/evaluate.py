"""The commands that measure a trained model: eval and benchmark."""

from typing import Annotated

from typer import Option

from orchestrator import benchmark, evaluate
from orchestrator.cli.common import (
    DataOption,
    DataOverrides,
    Json,
    RowsOption,
    RunOrModel,
    Trust,
    exit_codes,
    print_report,
    spinner,
)
from orchestrator.specs import parse_overrides

RowsOutput = Annotated[
    str | None,
    Option(
        "--output", "-o", metavar="FILE", help="Write every row to a new .csv, .jsonl, .parquet or .xlsx."
    ),
]


def eval_command(
    run: RunOrModel,
    overrides: DataOverrides = None,
    data: DataOption = None,
    rows: RowsOption = None,
    output: RowsOutput = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Score the tuned model against its base: loss, perplexity and task metrics, with intervals."""
    with exit_codes(), spinner("Evaluating"):
        changes = parse_overrides(overrides or [])
        report = evaluate(
            run, data=data, rows=rows, output=output, overrides=changes, trust_remote_code=trust
        )
    print_report(report, as_json)


def benchmark_command(
    run: RunOrModel,
    overrides: DataOverrides = None,
    only: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Any of perplexity,training,generation,memory.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Sequences at once.")] = 4,
    length: Annotated[int | None, Option(min=2, help="Tokens in a sequence; 128 by default.")] = None,
    data: DataOption = None,
    rows: RowsOption = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure perplexity, training and generation throughput, and peak memory."""
    with exit_codes(), spinner("Measuring"):
        report = benchmark(
            run,
            only=[name.strip() for names in only or [] for name in names.split(",")],
            batch_size=batch_size,
            length=length,
            data=data,
            rows=rows,
            overrides=parse_overrides(overrides or []),
            trust_remote_code=trust,
        )
    print_report(report, as_json)
