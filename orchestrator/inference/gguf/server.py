"""A llama-server of our own, on loopback, for as long as the exported file is asked."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import torch

from orchestrator.inference.gguf.tools import SERVER, Program, running
from workers.data.formats.messages import Message, Tool
from workers.errors import first_line

_POLL_SECONDS = 0.1
# llama-server fails a request whose answer is not valid UTF-8, so a user gets none either.
_NO_ANSWER = {"tokens": [], "stop_type": "eos"}
_FIX = "Try a newer llama.cpp, or add --rows 0 to export the file without asking it."


@dataclass(frozen=True)
class LlamaServer:
    """Takes the steps of /v1/chat/completions one by one, to see the tokens and the answer unparsed."""

    program: Program
    session: requests.Session
    url: str

    def apply_template(self, messages: list[Message], tools: list[Tool]) -> str:
        request = {"messages": messages} | ({"tools": tools} if tools else {})
        return str(self._post("apply-template", request)["prompt"])

    def tokenize(self, prompt: str) -> list[int]:
        return list(self._post("tokenize", {"content": prompt, "add_special": True})["tokens"])

    def complete(self, prompt: list[int], max_new_tokens: int, stop_id: int, grammar: str) -> list[int]:
        """Decodes greedily. Whichever token llama.cpp ends the reply at, the result has `stop_id` there."""
        request = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0, "return_tokens": True}
        reply = self._post("completion", request | {"grammar": grammar})
        return [*reply["tokens"][:-1], stop_id] if reply["stop_type"] == "eos" else list(reply["tokens"])

    def _post(self, route: str, request: dict[str, Any]) -> Any:
        try:
            response = self.session.post(f"{self.url}/{route}", json=request)
            if response.ok:
                return response.json()
            if route == "completion" and "Failed to parse input" in response.text:
                return _NO_ANSWER
            cause = " ".join(response.text.split())[:300]
        except requests.RequestException as error:
            cause = first_line(error)
        self.program.process.poll()
        raise self.program.failure(f"Its /{route} gave: {cause}\n{_FIX}")


@contextmanager
def serving(server: Path, file: Path, context: int) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key = secrets.token_hex()  # against the machine's other users
    command = [str(server), "--model", str(file), "--jinja", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--threads", str(torch.get_num_threads())]
    with running(SERVER, command, {"LLAMA_API_KEY": key}) as program, requests.Session() as session:
        session.trust_env = False  # which would send loopback's traffic to a proxy
        session.headers["Authorization"] = f"Bearer {key}"
        url = f"http://127.0.0.1:{port}"
        while not _is_ready(session, url):
            if program.process.poll() is not None:
                raise program.failure(_FIX)
            time.sleep(_POLL_SECONDS)
        yield LlamaServer(program, session, url)


def _is_ready(session: requests.Session, url: str) -> bool:
    with suppress(requests.RequestException):
        return session.get(f"{url}/health", timeout=5).ok
    return False
