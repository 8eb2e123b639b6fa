"""The generate command."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from orchestrator import InputError, open_model
from orchestrator.cli import chat
from orchestrator.cli.common import (
    Json,
    RunOrModel,
    Trust,
    exit_codes,
    spinner,
)
from orchestrator.text import printable


def generate_command(
    run: RunOrModel,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Without one, a chat.")] = None,
    file: Annotated[str | None, Option(metavar="PROMPTS", help="A text or data file, one to a row.")] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of a --file that is not Unicode.")] = None,
    image: Annotated[
        list[str] | None, Option(metavar="PATH", help="An image for the prompt or the chat. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="By default, as in the run.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    base: Annotated[bool, Option("--base", help="Ask the base model instead.")] = False,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt or a file of prompts, or chat. Prompts are written as they were in training."""
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "base": base}
    with exit_codes():
        if file == "":
            raise InputError("--file is empty. Name a file of prompts.")
        if file and prompt is not None:
            raise InputError("There is a prompt and a --file. Keep one.")
        if encoding is not None and not file:
            raise InputError("--encoding says how to read a file. Name one with --file, or remove it.")
        if file and image:
            raise InputError("There is an --image and a --file. Name the images in the file.")
        if image:
            options["images"] = image
        with spinner("Loading the model"):
            model = open_model(run, trust_remote_code=trust)
        if file:
            for number, row in enumerate(model.generate_file(file, encoding=encoding, **options)):
                separator = "\n" if number else ""
                pair = printable(f"{separator}> {row['prompt']}\n{row['answer']}")
                print(json.dumps(row) if as_json else pair, flush=True)
        elif prompt is not None:
            chat.answer(model, prompt, prompt, options, as_json)
        else:
            chat.converse(model, options, as_json)
