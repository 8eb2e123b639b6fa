"""`serve`: an OpenAI-compatible endpoint, which is a front to vLLM or to transformers' server."""

import atexit
import importlib.util
import ipaddress
import os
import re
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from orchestrator.inference.model_source import RunLike, open_source
from orchestrator.text import printable
from workers.errors import InputError, RunError

API_KEY = "ORCHESTRATOR_API_KEY"
_ENGINES = ("auto", "vllm", "transformers")
_EXTRA = ("aiohttp", "fastapi", "openai", "uvicorn")


class Server(AbstractContextManager["Server"]):
    """An endpoint that is being served. Make one with `orchestrator.serve`.

    `url` is an OpenAI client's `base_url`, and `name` is its `model`.
    """

    def __init__(
        self, url: str, name: str, engine: str, resources: ExitStack, failure: Callable[[], str | None]
    ) -> None:
        self.url, self.name, self.engine = url, name, engine
        self._resources, self._failure, self._closed = resources, failure, threading.Event()
        atexit.register(self.close)

    def wait(self) -> None:
        """Blocks until the server is closed, or until Ctrl-C. Raises `RunError` if the engine stops."""
        while not self._closed.wait(1):
            if (failure := self._failure()) and not self._closed.is_set():
                raise RunError(failure)

    def close(self) -> None:
        """Ends the requests in progress, stops the engine and frees the port."""
        self._closed.set()
        atexit.unregister(self.close)
        self._failure = lambda: None  # which held the engine
        self._resources.close()

    def to_dict(self) -> dict[str, str]:
        return {"url": self.url, "name": self.name, "engine": self.engine}

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return printable(f'The model "{self.name}" is at {self.url}, on {self.engine}')


def serve(
    run: RunLike,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key: str | None = None,
    engine: str = "auto",
    trust_remote_code: bool = False,
) -> Server:
    """Serves the model from a thread, and returns once it answers. A `port` of 0 takes a free one.

    A `host` other than loopback needs `api_key`, which by default is the variable ORCHESTRATOR_API_KEY.
    `engine` is `vllm`, `transformers`, or `auto` for vLLM where it is installed and has a GPU.
    """
    if engine not in _ENGINES:
        raise InputError(f'--engine is "{engine}". Use one of {", ".join(_ENGINES)}.')
    if not (type(port) is int and 0 <= port <= 65535):
        raise InputError(f"--port is {port!r}. Give a whole number from 0 to 65535.")
    key = (os.environ.get(API_KEY) or None) if api_key is None else api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise InputError("The API key is empty, or has a space or a character outside ASCII. Choose another.")
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise InputError("serve needs an extra. Run: pip install 'lora-orchestrator[serve]'")
    with ExitStack() as resources:
        listener = resources.enter_context(_listen(host, port, has_key=bool(key)))
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}/v1"
        with open_source(run, trust_remote_code) as source:
            from orchestrator.serving.app import listening
            from orchestrator.serving.endpoint import open_endpoint

            endpoint = open_endpoint(source, engine, lambda: open_source(run, trust_remote_code), resources)
        resources.enter_context(listening(endpoint, listener, address, key))
        return Server(url, endpoint.name, endpoint.engine.name, resources.pop_all(), endpoint.engine.failure)


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    """Takes the port before the model loads, so that a taken one is known at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(f"--host {host} is not loopback, so it needs a key. Set {API_KEY} to one.")
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise InputError(
            f"Cannot listen on {host}:{port} ({cause}). Choose another --port or --host."
        ) from None
