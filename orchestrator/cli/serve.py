"""`serve`."""

import json
import logging
from typing import Annotated

from typer import Option

import orchestrator
from orchestrator.cli.common import Json, RunOrModel, Trust, exit_codes, spinner
from orchestrator.process import terminating_like_ctrl_c
from orchestrator.serving import API_KEY


def serve_command(
    run: RunOrModel,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, Option(metavar="KEY", help=f"Prefer {API_KEY}, which other users cannot see.")
    ] = None,
    engine: Annotated[str, Option(help="vllm, transformers, or auto for vLLM if it has a GPU.")] = "auto",
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Serve the model as an OpenAI-compatible endpoint."""
    with exit_codes("Stopped."), terminating_like_ctrl_c():
        with spinner("Loading the model"):
            server = orchestrator.serve(
                run, port=port, host=host, api_key=api_key, engine=engine, trust_remote_code=trust_remote_code
            )
        with server:
            _log_requests()
            print(json.dumps(server.to_dict()) if as_json else f"{server!r} (Ctrl-C stops it)", flush=True)
            server.wait()


def _log_requests() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("orchestrator.serving")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
