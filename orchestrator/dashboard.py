"""MLflow's web page, served on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.names import IDENTITY
from orchestrator.runs import read_spec
from orchestrator.tracking import OFFLINE, tracking_uri
from workers.errors import InputError, RunError
from workers.storage import Folder

HOST = "127.0.0.1"


def find_store(folder: Path) -> str:
    """The tracking store of a run, or of a folder of runs."""
    folder = folder.expanduser().absolute()
    if (folder / IDENTITY).is_file():
        uri = tracking_uri(read_spec(Folder(str(folder))).tracking.uri, str(folder.parent))
    else:
        uri = tracking_uri(None, str(folder))
    if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).is_file():
        raise InputError(
            f"{folder} has no MLflow store. Run a job first, or name a run or the folder of runs."
        )
    return uri


@contextmanager
def serving(store: str, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Yields the server's process once it answers, and ends it afterwards."""
    if _answers(port):
        raise InputError(f"--port: {port} is in use. Choose another.")
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store, "--no-serve-artifacts"]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    environment = OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            while not _answers(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise RunError(
                        f"MLflow's server did not start:\n{log.read().decode(errors='replace')[-1000:]}"
                    )
                time.sleep(0.2)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)  # it has children of its own
            server.wait()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
