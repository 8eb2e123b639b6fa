"""The commands that train: a model, or a tokenizer."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import orchestrator
from orchestrator.cli.common import Json, exit_codes, print_report, spinner
from orchestrator.driver.outcomes import exit_code, print_outcomes
from orchestrator.filenames import IDENTITY
from orchestrator.jobs.client import follow, submit_all
from orchestrator.jobs.outputs import check_output
from orchestrator.specs import list_specs, parse_overrides
from workers.errors import InputError


def run_command(
    arguments: Annotated[
        list[str],
        Argument(metavar="SPEC... [KEY=VALUE]...", help="Files or folders, then overrides: train.lr=1e-4."),
    ],
    address: Annotated[str | None, Option(help="Join the Ray cluster at host:port, or auto.")] = None,
    submit: Annotated[str | None, Option(metavar="URL", help="Run it on Ray Jobs, and follow it.")] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="With --submit, print its id and leave.")] = False,
    runtime_env: Annotated[
        Path | None, Option(metavar="FILE", help="With --submit, Ray's runtime environment (YAML or JSON).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train, or sweep if the spec has `sweep`. Several specs share one cluster. The same command resumes."""
    resumable = "Interrupted. Run the same command to resume."
    with exit_codes("Stopped following. A submitted job goes on." if submit else resumable):
        if submit and address:
            raise InputError("--submit and --address both name a cluster. Keep one.")
        if not submit and (no_wait or runtime_env):
            raise InputError("--no-wait and --runtime-env are for a submitted job. Add --submit URL.")
        paths = [Path(word) for word in arguments if "=" not in word or os.path.lexists(word)]
        if not paths:
            raise InputError("There is no spec among the arguments. Name a YAML or JSON file first.")
        overrides = parse_overrides([word for word in arguments if Path(word) not in paths])
        files = list_specs(paths)
        specs = [orchestrator.load_spec(file, overrides) for file in files]
        several = len(paths) > 1 or (paths[0].is_dir() and not (paths[0] / IDENTITY).exists())
        if submit:
            for file in files:
                check_output(file, overrides)
            job = submit_all(specs, submit, runtime_env)
            which = shlex.join(["--address", job.url, job.id])
            print(f"Submitted {job.id}.{'' if no_wait else ' Ctrl-C leaves it running.'}", file=sys.stderr)
            print(f"Follow it with: ray job logs -f {which}", file=sys.stderr)
            print(f"Stop it with: ray job stop {which}", file=sys.stderr)
            if no_wait:
                print(json.dumps({"id": job.id, "url": job.url}) if as_json else job.id)
                return
            outcomes = follow(job, len(specs), sys.stderr)
        elif several:
            outcomes = orchestrator.run_all(specs, address=address)
        else:
            outcomes = [orchestrator.run(specs[0], address=address)]
    print_outcomes([spec.name for spec in specs], outcomes, several, as_json)
    raise Exit(exit_code(outcomes))


def tokenizer_command(
    data: Annotated[
        list[str],
        Argument(metavar="DATA...|SPEC", help="Files, folders, globs or URIs; or YAML of data and options."),
    ],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="DIR", help="New or empty; tokenizer by default.")
    ] = None,
    kind: Annotated[
        str | None, Option("--type", metavar="TYPE", help="unigram (the default), bpe, char or word.")
    ] = None,
    vocab_size: Annotated[
        int | None, Option(help="With the special tokens; 8000 by default. For char, an upper limit.")
    ] = None,
    character_coverage: Annotated[
        float | None, Option(help="The share of characters with a token: 0.9995, or 1 for char and word.")
    ] = None,
    max_rows: Annotated[int | None, Option(help="Train on a seeded sample of this many.")] = None,
    seed: Annotated[int | None, Option(help="That sample's seed; 0 by default.")] = None,
    special_token: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="Beside PAD, BOS, EOS and UNK. Repeatable.")
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The text column; detected if unset.")] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of files that are not Unicode, such as cp1252.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a SentencePiece tokenizer, in a folder that AutoTokenizer loads too."""
    with exit_codes(), spinner("Training the tokenizer"):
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
            encoding=encoding,
        )
    print_report(trained, as_json)
