"""The commands that use a trained model: eval, generate, benchmark, export and push."""

import json
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.cli import chat
from orchestrator.cli.common import Json, exit_codes, print_report, spinner
from orchestrator.specs import parse_overrides
from orchestrator.text import printable

ModelArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, an adapter or model folder, or a Hub id.")
]
DataOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.prompt=text.")
]
DataOption = Annotated[str | None, typer.Option(metavar="FILE", help="By default, the run's held-out rows.")]
RowsOption = Annotated[int | None, typer.Option(min=1, help="Score a seeded sample of this many.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")]
Merge = Annotated[bool, typer.Option("--merge", help="Fold the adapter into a standalone model.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="fp32|bf16|fp16", help="A whole model's precision; fp32 by default.")
]


def eval_command(
    run: ModelArgument,
    overrides: DataOverrides = None,
    data: DataOption = None,
    rows: RowsOption = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Score the tuned model against its base: loss, perplexity and task metrics, with intervals."""
    with exit_codes(), spinner("Evaluating"):
        report = orchestrator.evaluate(
            run, data=data, rows=rows, overrides=parse_overrides(overrides or []), trust_remote_code=trust
        )
    print_report(report, as_json)


def generate_command(
    run: ModelArgument,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Without one, a chat.")] = None,
    file: Annotated[
        str | None, typer.Option(metavar="PROMPTS", help="Answer each row of a text or data file.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="An image for the prompt or the chat. Repeatable."),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="By default, as in the run.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    base: Annotated[bool, typer.Option("--base", help="Ask the base model instead.")] = False,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt or a file of prompts, or chat. Prompts are written as they were in training."""
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "base": base}
    with exit_codes():
        if file == "":
            raise orchestrator.InputError("--file is empty. Name a file of prompts.")
        if file and prompt is not None:
            raise orchestrator.InputError("There is a prompt and a --file. Keep one.")
        if file and image:
            raise orchestrator.InputError("There is an --image and a --file. Name the images in the file.")
        if image:
            options["images"] = image
        with spinner("Loading the model"):
            model = orchestrator.open_model(run, trust_remote_code=trust)
        if file:
            for number, row in enumerate(model.generate_file(file, **options)):
                separator = "\n" if number else ""
                pair = printable(f"{separator}> {row['prompt']}\n{row['answer']}")
                print(json.dumps(row) if as_json else pair, flush=True)
        elif prompt is not None:
            chat.answer(model, prompt, prompt, options, as_json)
        else:
            chat.converse(model, options, as_json)


def benchmark_command(
    run: ModelArgument,
    overrides: DataOverrides = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help="Any of perplexity, training, generation and memory, with commas."
        ),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences at once.")] = 4,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens in a sequence; 128 by default.")] = None,
    data: DataOption = None,
    rows: RowsOption = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure perplexity, training and generation throughput, and peak memory."""
    with exit_codes(), spinner("Measuring"):
        report = orchestrator.benchmark(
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


def export_command(
    run: ModelArgument,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    merge: Merge = False,
    dtype: Dtype = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Write the adapter or a merged model, then load it again and compare."""
    with exit_codes(), spinner("Exporting"):
        report = orchestrator.export(run, folder, merge=merge, dtype=dtype, trust_remote_code=trust)
    print_report(report, as_json)


def push_command(
    run: ModelArgument,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="As owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="By default it is private.")] = False,
    merge: Merge = False,
    dtype: Dtype = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Upload the adapter or a merged model to the Hugging Face Hub, with a model card."""
    with exit_codes(), spinner("Pushing"):
        url = orchestrator.push(
            run, repo, private=not public, merge=merge, dtype=dtype, trust_remote_code=trust
        )
    print(json.dumps({"url": url}) if as_json else f"Pushed to {url} ({'public' if public else 'private'}).")
