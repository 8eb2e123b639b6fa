"""The generate command."""

import json
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from orchestrator import InputError, generate_file, open_model
from orchestrator.cli import chat
from orchestrator.cli.common import (
    Json,
    RunOrModel,
    Trust,
    exit_codes,
    print_report,
    spinner,
)
from orchestrator.reporting.progress import log_note
from orchestrator.text import printable


def generate_command(
    run: RunOrModel,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Without one, a chat.")] = None,
    file: Annotated[str | None, Option(metavar="PROMPTS", help="A text or data file, one to a row.")] = None,
    output: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Write --file's rows with their answers: .csv, .jsonl, .parquet or .xlsx."
        ),
    ] = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The one of --file that has the prompt.")
    ] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="Of a --file that has several.")] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of a --file that is not Unicode.")] = None,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="In --output, leave a prompt such as a too long one unanswered.")
    ] = False,
    image: Annotated[
        list[str] | None, Option(metavar="PATH", help="An image for the prompt or the chat. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="By default, as in the run.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="For --temperature with --output. By default, 0.")] = None,
    base: Annotated[bool, Option("--base", help="Ask the base model instead.")] = False,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt or a file of prompts, or chat. Prompts are written as they were in training."""
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "base": base}
    reading: dict[str, Any] = {"column": column, "sheet": sheet, "encoding": encoding}
    with exit_codes("Interrupted. Run the same command to go on." if output else "Interrupted."):
        if file == "":
            raise InputError("--file is empty. Name a file of prompts.")
        if file and prompt is not None:
            raise InputError("There is a prompt and a --file. Keep one.")
        if not file and (given := [name for name, value in reading.items() if value is not None]):
            raise InputError(f"--{given[0]} says how to read a file. Name one with --file, or remove it.")
        if output is not None and not file:
            raise InputError("--output is for the answers to a file. Name one with --file, or remove it.")
        if output is None and (skip_bad_rows or seed is not None):
            option = "--skip-bad-rows" if skip_bad_rows else "--seed"
            raise InputError(f"{option} is for writing a file. Name one with --output, or remove it.")
        if file and image:
            raise InputError("There is an --image and a --file. Name the images in the file.")
        if file and output is not None:
            options |= reading | {"skip_bad_rows": skip_bad_rows, "seed": seed, "trust_remote_code": trust}
            with spinner("Loading the model"):
                report = generate_file(run, file, output, on_note=log_note, **options)
            print_report(report if as_json else replace(report, notes=[]), as_json)
            return
        if image:
            options["images"] = image
        with spinner("Loading the model"):
            model = open_model(run, trust_remote_code=trust)
        if file:
            for number, row in enumerate(model.generate_file(file, **reading, **options)):
                separator = "\n" if number else ""
                pair = printable(f"{separator}> {row['prompt']}\n{row['answer']}")
                print(json.dumps(row) if as_json else pair, flush=True)
        elif prompt is not None:
            chat.answer(model, prompt, prompt, options, as_json)
        else:
            chat.converse(model, options, as_json)
