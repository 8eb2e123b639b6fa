"""The commands that write a trained model out: export and push."""

import json
import os
from contextlib import nullcontext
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
from orchestrator.inference.gguf.options import DEFAULT_ROWS, TYPES
from orchestrator.inference.gguf.tools import CHECKOUT_VARIABLE
from orchestrator.process import terminating_like_ctrl_c

Merge = Annotated[bool, Option("--merge", help="Fold the adapter into a standalone model.")]
Dtype = Annotated[str | None, Option(metavar="fp32|bf16|fp16", help="Of a whole model; fp32 by default.")]


def export_command(
    run: RunOrModel,
    folder: Annotated[str, Argument(metavar="DIR", help="A new or empty folder.")],
    merge: Merge = False,
    dtype: Dtype = None,
    gguf: Annotated[
        str | None, Option(metavar="|".join(TYPES), help="Write a GGUF file, for llama.cpp and Ollama.")
    ] = None,
    llama_cpp: Annotated[
        str | None,
        Option(
            metavar="DIR", help=f"A checkout of llama.cpp. By default ${CHECKOUT_VARIABLE}, then the PATH."
        ),
    ] = None,
    data: Annotated[
        str | None, Option(metavar="FILE", help="Ask the GGUF file these rows, not the held-out ones.")
    ] = None,
    rows: Annotated[
        int | None, Option(min=0, help=f"Ask it at most this many: {DEFAULT_ROWS} by default, or 0 for none.")
    ] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Write the adapter, a merged model or a GGUF file, then load it again and compare."""
    with (
        exit_codes(),
        terminating_like_ctrl_c() if os.name == "posix" else nullcontext(),
        spinner("Exporting"),
    ):
        report = export(
            run,
            folder,
            merge=merge,
            dtype=dtype,
            gguf=gguf,
            llama_cpp=llama_cpp,
            data=data,
            rows=rows,
            trust_remote_code=trust,
        )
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
