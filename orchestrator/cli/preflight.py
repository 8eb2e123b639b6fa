"""The commands that come before training. None starts Ray or loads weights."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

import orchestrator
from orchestrator import text
from orchestrator.cli.common import Json, Overrides, SpecFile, exit_codes, quieten_the_hub
from orchestrator.dataprep.image_detection import with_sources
from orchestrator.preflight.doctor import examine
from orchestrator.preflight.init_spec import DEFAULT_MODEL, write_starter
from orchestrator.preflight.preview import ShownExample, preview
from orchestrator.preflight.report import print_check, print_findings
from orchestrator.reporting import console as summary
from orchestrator.specs import parse_overrides
from orchestrator.specs.schema import spec_schema
from orchestrator.text import counted
from workers.data.formats.dataset_type import DatasetType
from workers.data.tokenize.encode import Dropped


def init_command(
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A file, folder, glob or URI.", show_default=False)
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the data's name with .yaml, here.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"A Hub id or a folder. By default {DEFAULT_MODEL}, or one that takes images."),
    ] = None,
) -> None:
    """Write a commented spec for this data."""
    with exit_codes():
        quieten_the_hub()
        path, notes = write_starter(data, model, output)
    name = shlex.quote(str(path))
    steps = [f"  orchestrator {command} {name}" for command in ("preview", "check", "run")]
    print(text.printable("\n".join([f"Wrote {path}.", *notes, "Next:", *steps])))


def preview_command(
    spec: SpecFile,
    overrides: Overrides = None,
    rows: Annotated[str, typer.Option(metavar="N|all", help="How many examples to show.")] = "3",
    as_json: Json = False,
) -> None:
    """Show examples with the trained tokens marked. Starts no Ray and loads no weights."""
    with exit_codes():
        if rows != "all" and not (rows.isdecimal() and int(rows) > 0):
            raise orchestrator.InputError(f'--rows is "{rows}". Give a number above 0, or all.')
        resolved = orchestrator.load_spec(spec, parse_overrides(overrides or []))
        quieten_the_hub()
        resolved, sources = with_sources(resolved)
        for item in preview(resolved, sources, None if rows == "all" else int(rows)):
            if isinstance(item, Dropped):
                print(text.printable(f"Dropped ({item.reason}): {item.detail}."), file=sys.stderr)
            elif as_json:
                print(json.dumps({"row": item.row, "sequences": [one.to_dict() for one in item.sequences]}))
            else:
                _print_example(item, resolved.dataset_type)
        for line in filter(None, [*summary.source_lines(sources), resolved.task_definition.preview_note]):
            print(text.printable(line), file=sys.stderr)


def _print_example(example: ShownExample, dataset_type: DatasetType) -> None:
    console = text.console(sys.stdout)
    coloured = console.color_system is not None and not console.no_color
    for number, sequence in enumerate(example.sequences, 1):
        part = f", sequence {number} of {len(example.sequences)}" * (len(example.sequences) > 1)
        part = f", {dataset_type.sequence_names[number - 1]}" if dataset_type.sequence_names else part
        trained = f"{sum(map(bool, sequence.weights)):,} trained ({'in green' if coloured else 'inside ⟦ ⟧'})"
        size = f"{counted(len(sequence.input_ids), 'token')}{', truncated' * example.truncated}"
        console.print(
            f"Row {example.row}{part}: {size}{f', {trained}' * (not dataset_type.is_prompt_only)}",
            style="bold",
        )
        for image in sequence.images:
            console.print(Text(f"Image: {text.printable(image)}"), soft_wrap=True)
        body = Text()
        for piece, is_trained in sequence.short_spans:
            marked = f"⟦{piece}⟧" if is_trained and not coloured else piece
            body.append(text.printable(marked), "bold green" if is_trained else "dim")
        console.print(body, "", sep="\n", soft_wrap=True)


def check_command(spec: SpecFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Read all the data, and show the plan, its cost and its problems. Trains nothing."""
    with exit_codes():
        resolved = orchestrator.load_spec(spec, parse_overrides(overrides or []))
        quieten_the_hub()
        found = orchestrator.check(resolved)
        if as_json:
            print(json.dumps(found.to_dict(), indent=2))
        else:
            print_check(text.console(sys.stdout), found)
        if found.error:
            raise orchestrator.InputError(found.error)


def schema_command() -> None:
    """Print the spec's JSON Schema, with which an editor completes keys."""
    print(json.dumps(spec_schema(), indent=2))


def doctor_command(
    spec: Annotated[
        Path | None,
        typer.Argument(metavar="[SPEC]", help="Whose output and tracking to try.", show_default=False),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check this machine's versions, devices, extras, storage and tracking."""
    with exit_codes():
        findings = examine(orchestrator.load_spec(spec, parse_overrides(overrides or [])) if spec else None)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        print_findings(text.console(sys.stdout), findings)
    raise typer.Exit(any(finding.status == "failed" for finding in findings))
