"""`ui`: a web page for someone who never opens YAML."""

import importlib.util
import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from orchestrator.specs import default_output
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import LOGIN
from workers.errors import InputError

_Path = str | os.PathLike[str]


class Page(AbstractContextManager["Page"]):
    """A page that is being served. Make one with `orchestrator.ui`."""

    def __init__(self, url: str, stop: Callable[[], None]) -> None:
        self.url, self._stop = url, stop
        self._closed = threading.Event()

    def wait(self) -> None:
        """Blocks until the page is closed, or until Ctrl-C."""
        self._closed.wait()

    def close(self) -> None:
        """Stops the server, and waits for its work with a model to end. Runs that it started go on."""
        if not self._closed.is_set():
            self._closed.set()
            self._stop()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"The page is at {self.url}"


def ui(
    *,
    output: _Path | None = None,
    folders: Iterable[_Path] | None = None,
    host: str = "127.0.0.1",
    port: int = 7860,
) -> Page:
    """Serves the page from a thread, and returns at once.

    Runs go to `output`. A visitor may name data and models only inside `folders`, by default the current one.
    A `host` other than loopback needs the variable ORCHESTRATOR_LOGIN, as user:password.
    """
    user, _, password = os.environ.get(LOGIN, "").partition(":")
    if os.environ.get(LOGIN) and not (user and password):
        raise InputError(f"{LOGIN} lacks a user or a password. Write it as user:password.")
    if not (user or _is_loopback(host)):
        raise InputError(f"--host {host} is not loopback, so it needs a login. Set {LOGIN}=user:password.")
    if "://" in (place := os.fspath(output or default_output())):
        raise InputError(f"The page keeps its runs on a disk, not in {place}. Name a folder with --output.")
    given = [folders] if isinstance(folders, str | os.PathLike) else list(folders or ["."])
    readable = [Path(folder).expanduser().resolve() for folder in given]
    if missing := [folder for folder in readable if not folder.is_dir()]:
        raise InputError(f"--folder: {missing[0]} is not a folder. Check the path.")
    if not importlib.util.find_spec("gradio"):
        raise InputError("The page needs Gradio. Run: pip install 'lora-orchestrator[ui]'")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        fix = "Choose another --port or --host"
        raise InputError(f"The page cannot listen on {host}:{port} ({cause}). {fix}.") from None
    policy = PathPolicy(Path(place).expanduser().resolve(), tuple(readable))
    try:
        policy.transfers.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot write to {policy.output} ({error.strerror})"
        raise InputError(f"--output: {cause}. Name another.") from None
    os.environ |= {"GRADIO_TEMP_DIR": str(policy.transfers), "GRADIO_ANALYTICS_ENABLED": "False"}
    from orchestrator.webui.server import serve  # imports Gradio, which reads those variables

    return Page(*serve(policy, host, port, (user, password) if user else None))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
