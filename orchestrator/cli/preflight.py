"""The commands that come before training. None starts Ray or loads weights."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Exit, Option

import orchestrator
from orchestrator import text
from orchestrator.cli.common import Json, KeyValues, SpecFile, exit_codes, quiet_hub, spinner
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.doctor import examine, print_findings
from orchestrator.preflight.importing import TOOLS
from orchestrator.preflight.init_spec import DEFAULT_MODEL, write_initial_spec
from orchestrator.preflight.preview import PreviewExample, preview
from orchestrator.preflight.report import print_check
from orchestrator.reporting.console import source_lines
from orchestrator.specs import load_spec, parse_overrides
from orchestrator.specs.schema import spec_schema
from orchestrator.text import counted, printable
from workers.data.formats.dataset_type import DatasetType
from workers.data.tokenize.encode import Dropped


def init_command(
    data: Annotated[str | None, Argument(metavar="[DATA]", help="A file, folder, glob or URI.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default, a .yaml file here, named after the input.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help=f"A Hub id or a folder. By default the config's, {DEFAULT_MODEL}, or a vision model."),
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of files that are not Unicode, such as cp1252.")
    ] = None,
    config: Annotated[
        Path | None, Option("--from", metavar="CONFIG", help="A config of Axolotl, LLaMA-Factory or TRL.")
    ] = None,
    tool: Annotated[
        str | None, Option(metavar="NAME", help=f"Whose config it is, if not detected: {', '.join(TOOLS)}.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Sets a key of the config; null removes it."),
    ] = None,
    examples_per_sequence: Annotated[
        float | None,
        Option(metavar="N", help="In a packed sequence of that tool. By default it is measured."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a commented spec for this data, or from another tool's config."""
    with exit_codes():
        if config and (data or encoding):
            raise orchestrator.InputError(
                "--from takes the data that its config names. Remove DATA and --encoding."
            )
        if config:
            with spinner(f"Importing {config}"):
                imported = orchestrator.import_spec(
                    config,
                    output,
                    tool=tool,
                    model=model,
                    overrides=parse_overrides(overrides or []),
                    examples_per_sequence=examples_per_sequence,
                )
            path, report, lines = imported.path, imported.to_dict(), [repr(imported), ""]
        else:
            if tool or overrides or examples_per_sequence is not None:
                raise orchestrator.InputError("--tool, --set and --examples-per-sequence need --from CONFIG.")
            path, notes = _init_from_data(data, model, output, encoding)
            report, lines = {"path": str(path), "notes": notes}, [f"Wrote {path}.", *notes]
    steps = [f"  orchestrator {command} {shlex.quote(str(path))}" for command in ("preview", "check", "run")]
    print(json.dumps(report, indent=2) if as_json else printable("\n".join([*lines, "Next:", *steps])))


def _init_from_data(
    data: str | None, model: str | None, output: Path | None, encoding: str | None
) -> tuple[Path, list[str]]:
    if data is None:
        raise orchestrator.InputError("init needs a data file, or --from with another tool's config.")
    quiet_hub()
    try:
        return write_initial_spec(data, model, output, encoding)
    except orchestrator.InputError as error:  # there is no spec yet to set the key in
        raise orchestrator.InputError(str(error).replace("data.encoding", "--encoding")) from None


def preview_command(
    spec: SpecFile,
    overrides: KeyValues = None,
    rows: Annotated[str, Option(metavar="N|all", help="How many examples to show.")] = "3",
    as_json: Json = False,
) -> None:
    """Show examples with the trained tokens marked. Starts no Ray and loads no weights."""
    with exit_codes():
        if rows != "all" and not (rows.isdecimal() and int(rows) > 0):
            raise orchestrator.InputError(f'--rows is "{rows}". Give a number above 0, or all.')
        quiet_hub()
        resolved, sources = resolve_sources(load_spec(spec, parse_overrides(overrides or [])))
        for item in preview(resolved, sources, None if rows == "all" else int(rows)):
            if isinstance(item, Dropped):
                print(printable(f"Dropped ({item.reason}): {item.detail}."), file=sys.stderr)
            elif as_json:
                sequences = [sequence.to_dict() for sequence in item.sequences]
                print(json.dumps({"row": item.row, "sequences": sequences}))
            else:
                _print_example(item, resolved.dataset_type)
        for line in filter(None, [*source_lines(sources), resolved.task_definition.preview_note]):
            print(printable(line), file=sys.stderr)


def _print_example(example: PreviewExample, dataset_type: DatasetType) -> None:
    console = text.console(sys.stdout)
    coloured = console.color_system is not None and not console.no_color
    for index, sequence in enumerate(example.sequences):
        title = f"Row {example.row}"
        if dataset_type.sequence_names:
            title += f", {dataset_type.sequence_names[index]}"
        elif len(example.sequences) > 1:
            title += f", sequence {index + 1} of {len(example.sequences)}"
        title += f": {counted(len(sequence.input_ids), 'token')}{', truncated' if example.truncated else ''}"
        if not dataset_type.is_prompt_only:
            marking = "in green" if coloured else "inside ⟦ ⟧"
            title += f", {sum(map(bool, sequence.weights)):,} trained ({marking})"
        console.print(title, style="bold")
        for image in sequence.images:
            console.print(f"Image: {printable(image)}", soft_wrap=True)
        body = Text()
        for piece, is_trained in sequence.short_spans:
            marked = f"⟦{piece}⟧" if is_trained and not coloured else piece
            body.append(printable(marked), "bold green" if is_trained else "dim")
        console.print(body, "", sep="\n", soft_wrap=True)


def check_command(spec: SpecFile, overrides: KeyValues = None, as_json: Json = False) -> None:
    """Read all the data, and show the plan, its cost and its problems. Trains nothing."""
    with exit_codes():
        quiet_hub()
        report = orchestrator.check(load_spec(spec, parse_overrides(overrides or [])))
        if as_json:
            print(json.dumps(report.to_dict(), indent=2))
        else:
            print_check(text.console(sys.stdout), report)
        if report.error:
            raise orchestrator.InputError(report.error)


def schema_command() -> None:
    """Print the spec's JSON Schema, with which an editor completes keys."""
    print(json.dumps(spec_schema(), indent=2))


def doctor_command(
    spec: Annotated[Path | None, Argument(metavar="[SPEC]", help="Try its output and tracking too.")] = None,
    overrides: KeyValues = None,
    as_json: Json = False,
) -> None:
    """Check this machine's versions, devices, extras, storage and tracking."""
    with exit_codes():
        findings = examine(load_spec(spec, parse_overrides(overrides or [])) if spec else None)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        print_findings(text.console(sys.stdout), findings)
    raise Exit(any(finding.status == "failed" for finding in findings))
