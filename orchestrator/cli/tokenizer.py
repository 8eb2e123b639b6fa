"""The command that trains a tokenizer."""

import json
import sys
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.common import Json, exit_codes, quieten_the_hub
from orchestrator.reporting.progress import Progress


def tokenizer_command(
    data: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...|SPEC",
            help="Files, folders, globs or URIs; or a YAML file with the options' keys and data.",
            show_default=False,
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder; tokenizer by default."),
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help="unigram (the default), bpe, char or word.")
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(help="With the special tokens; 8000 by default. For char, an upper limit.")
    ] = None,
    character_coverage: Annotated[
        float | None,
        typer.Option(help="The share of characters with a token: 0.9995, or 1 for char and word."),
    ] = None,
    max_rows: Annotated[int | None, typer.Option(help="Train on a seeded sample of this many.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of that sample; 0 by default.")] = None,
    special_token: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="Beside PAD, BOS, EOS and UNK. Repeatable.")
    ] = None,
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="That has the text. By default, detected.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a SentencePiece tokenizer, in a folder that AutoTokenizer loads too."""
    with exit_codes(), Progress(sys.stderr, enabled=sys.stderr.isatty()) as display:
        quieten_the_hub()
        display.stage("Training the tokenizer")
        trained = orchestrator.train_tokenizer(
            data,
            output=output,
            type=kind,
            vocab_size=vocab_size,
            character_coverage=character_coverage,
            max_rows=max_rows,
            seed=seed,
            special_tokens=special_token or None,
            column=column,
        )
    print(json.dumps(trained.to_dict(), indent=2) if as_json else repr(trained))
