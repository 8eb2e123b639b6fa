"""The commands that use what a run made."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator import text
from orchestrator.cli import chat
from orchestrator.cli.common import Json, exit_codes, quieten_the_hub
from orchestrator.reporting.progress import Progress
from orchestrator.specs import parse_overrides

Model = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run, an adapter or model folder, or a Hub id.", show_default=False),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.prompt=text.", show_default=False),
]
Data = Annotated[str | None, typer.Option(metavar="FILE", help="By default, the run's held-out rows.")]
Rows = Annotated[int | None, typer.Option(min=1, help="Score a seeded sample of this many.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")]
Merge = Annotated[bool, typer.Option("--merge", help="Fold the adapter into a standalone model.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="fp32|bf16|fp16", help="Of a whole model; fp32 by default.")
]


def eval_command(
    run: Model,
    overrides: Overrides = None,
    data: Data = None,
    rows: Rows = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Score the tuned model against its base: loss, perplexity and task metrics, with intervals."""
    with exit_codes(), _working("Evaluating"):
        found = orchestrator.evaluate(
            run, data=data, rows=rows, overrides=parse_overrides(overrides or []), trust_remote_code=trust
        )
    _print(found, as_json)


def generate_command(
    run: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Without one, a chat.", show_default=False)
    ] = None,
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
        options |= {"images": image} if image else {}
        with _working("Loading the model"):
            model = orchestrator.open_model(run, trust_remote_code=trust)
        if file:
            for number, row in enumerate(model.generate_file(file, **options)):
                pair = "\n" * bool(number) + text.printable(f"> {row['prompt']}\n{row['answer']}")
                print(json.dumps(row) if as_json else pair, flush=True)
        elif prompt is not None:
            chat.answer(model, prompt, prompt, options, as_json)
        else:
            chat.converse(model, options, as_json)


def benchmark_command(
    run: Model,
    overrides: Overrides = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help="Any of perplexity, training, generation and memory, with commas."
        ),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences at once.")] = 4,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens in a sequence; 128 by default.")] = None,
    data: Data = None,
    rows: Rows = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure perplexity, training and generation throughput, and peak memory."""
    with exit_codes(), _working("Measuring"):
        found = orchestrator.benchmark(
            run,
            only=[name.strip() for names in only or [] for name in names.split(",")],
            batch_size=batch_size,
            length=length,
            data=data,
            rows=rows,
            overrides=parse_overrides(overrides or []),
            trust_remote_code=trust,
        )
    _print(found, as_json)


def export_command(
    run: Model,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.", show_default=False)],
    merge: Merge = False,
    dtype: Dtype = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Write the adapter or a merged model, then load it again and compare."""
    with exit_codes(), _working("Exporting"):
        done = orchestrator.export(run, folder, merge=merge, dtype=dtype, trust_remote_code=trust)
    _print(done, as_json)


def push_command(
    run: Model,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="As owner/name.", show_default=False)],
    public: Annotated[bool, typer.Option("--public", help="By default it is private.")] = False,
    merge: Merge = False,
    dtype: Dtype = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Upload the adapter or a merged model to the Hugging Face Hub, with a model card."""
    with exit_codes(), _working("Pushing"):
        url = orchestrator.push(
            run, repo, private=not public, merge=merge, dtype=dtype, trust_remote_code=trust
        )
    print(json.dumps({"url": url}) if as_json else f"Pushed to {url} ({'public' if public else 'private'}).")


def ui_command(
    output: Annotated[Path | None, typer.Option(help="The folder of runs.", show_default="runs")] = None,
    folder: Annotated[
        list[Path] | None,
        typer.Option(help="Where visitors may name data and models. Repeatable.", show_default="this one"),
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs ORCHESTRATOR_LOGIN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 7860,
) -> None:
    """Serve a web page that trains, compares and downloads adapters."""
    with exit_codes("Stopped. Any run that was started goes on."):
        quieten_the_hub()
        with orchestrator.ui(output=output, folders=folder, host=host, port=port) as page:
            print(f"The page is at {page.url} (Ctrl-C stops it)", flush=True)
            page.wait()


@contextmanager
def _working(what: str) -> Iterator[None]:
    """Standard output is kept for the result, though some libraries log to it."""
    quieten_the_hub()
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr), Progress(sys.stderr, enabled=sys.stderr.isatty()) as display:
            display.stage(what)
            yield
    finally:
        logging.disable(logging.NOTSET)


def _print(report: Any, as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else repr(report))
