"""The commands that use a trained model: eval, generate, benchmark, export and push."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from orchestrator import InputError, benchmark, evaluate, export, open_model, push
from orchestrator.cli import chat
from orchestrator.cli.common import Json, exit_codes, print_report, spinner
from orchestrator.specs import parse_overrides
from orchestrator.text import printable

RunOrModel = Annotated[str, Argument(metavar="RUN", help="A run, an adapter or model folder, or a Hub id.")]
DataOverrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.prompt=text.")
]
DataOption = Annotated[str | None, Option(metavar="FILE", help="By default, the run's held-out rows.")]
RowsOption = Annotated[int | None, Option(min=1, help="Score a seeded sample of this many.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let the model's own code run.")]
Merge = Annotated[bool, Option("--merge", help="Fold the adapter into a standalone model.")]
Dtype = Annotated[str | None, Option(metavar="fp32|bf16|fp16", help="Of a whole model; fp32 by default.")]


def eval_command(
    run: RunOrModel,
    overrides: DataOverrides = None,
    data: DataOption = None,
    rows: RowsOption = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Score the tuned model against its base: loss, perplexity and task metrics, with intervals."""
    with exit_codes(), spinner("Evaluating"):
        changes = parse_overrides(overrides or [])
        report = evaluate(run, data=data, rows=rows, overrides=changes, trust_remote_code=trust)
    print_report(report, as_json)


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


def export_command(
    run: RunOrModel,
    folder: Annotated[str, Argument(metavar="DIR", help="A new or empty folder.")],
    merge: Merge = False,
    dtype: Dtype = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Write the adapter or a merged model, then load it again and compare."""
    with exit_codes(), spinner("Exporting"):
        report = export(run, folder, merge=merge, dtype=dtype, trust_remote_code=trust)
    print_report(report, as_json)


def push_command(
    run: RunOrModel,
    repo: Annotated[str, Argument(metavar="REPO", help="As owner/name.")],
    public: Annotated[bool, Option("--public", help="By default it is private.")] = False,
    merge: Merge = False,
    dtype: Dtype = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Upload the adapter or a merged model to the Hugging Face Hub, with a model card."""
    with exit_codes(), spinner("Pushing"):
        url = push(run, repo, private=not public, merge=merge, dtype=dtype, trust_remote_code=trust)
    print(json.dumps({"url": url}) if as_json else f"Pushed to {url} ({'public' if public else 'private'}).")
