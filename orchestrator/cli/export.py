"""The commands that write a trained model out: export and push."""

import json
from typing import Annotated

from typer import Argument, Option

from orchestrator import export, push
from orchestrator.cli.common import (
    Json,
    RunOrModel,
    Trust,
    exit_codes,
    print_report,
    spinner,
)

Merge = Annotated[bool, Option("--merge", help="Fold the adapter into a standalone model.")]
Dtype = Annotated[str | None, Option(metavar="fp32|bf16|fp16", help="Of a whole model; fp32 by default.")]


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
