"""MLflow's web page, served on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from orchestrator.filenames import IDENTITY, RESULT
from orchestrator.run_folder.folder import folder_at, read_result, read_spec, run_folders
from orchestrator.specs import default_output
from orchestrator.tracking import OFFLINE, find_artifacts, tracking_uri
from orchestrator.tracking.mlflow_view import VIEW_TAG, view_route
from workers.errors import InputError, OrchestratorError, RunError
from workers.secrets import redact
from workers.storage import Folder, exists, info, is_folder

HOST = "127.0.0.1"


def _named_folder(path: str | None) -> Folder:
    folder = folder_at(path or default_output())
    if path and not (folder.is_remote or exists(folder.path)):
        return Folder(default_output()) / path
    return folder


def find_store(path: str | None) -> str:
    """Finds the tracking store of a run, or of a folder of runs."""
    folder = _named_folder(path)
    if is_folder(folder.path) and folder.has(IDENTITY):
        configured, output = read_spec(folder).tracking.uri, folder.parent.path
    else:
        configured, output = None, folder.path
    find_artifacts(uri := tracking_uri(configured, output), output)
    if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).is_file():
        raise InputError(f"{folder.path} has no MLflow store. Run a job, or name a run or a folder of runs.")
    return uri


def first_page(path: str | None, port: int) -> str:
    """Returns the address of a run's trials, or of those of a folder's newest run. Else the home page's."""
    home, folder = f"http://{HOST}:{port}", _named_folder(path)
    runs = [folder] if folder.has(RESULT) else run_folders(folder)
    with suppress(OSError, ValueError, KeyError, OrchestratorError):  # the store may not have that run
        result = read_result(max(runs, key=lambda run: info(run.file(RESULT)).mtime))
        if parent := result and result.mlflow_run_id:
            experiment = _get(port, f"runs/get?run_id={parent}")["run"]["info"]["experiment_id"]
            tags = _get(port, f"experiments/get?experiment_id={experiment}")["experiment"].get("tags", [])
            has_view = any(tag["key"] == VIEW_TAG + parent for tag in tags)
            return f"{home}/{view_route(experiment, parent if has_view else None)}"
    return home


def _get(port: int, request: str) -> Any:
    with closing(HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET", f"/api/2.0/mlflow/{request}")
        return json.load(connection.getresponse())


@contextmanager
def serving(store: str, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Yields the server's process once it answers, and ends it afterwards."""
    if _is_listening(port):
        raise InputError(f"--port: {port} is in use. Choose another.")
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts"]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    environment = OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    environment["MLFLOW_BACKEND_STORE_URI"] = store  # a command line would show its password to everyone
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    output = redact(log.read().decode(errors="replace"))
                    raise RunError(f"MLflow's server did not start:\n{output[-1000:]}")
                time.sleep(0.2)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)  # it has children of its own
            server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
