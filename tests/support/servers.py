"""Real servers on loopback: S3 and MLflow."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
from pyarrow import fs

from orchestrator.tracking import OFFLINE
from tests.support.commands import eventually
from tests.support.processes import free_port


class Service:
    """A command, and all that it starts."""

    def __init__(self, folder, command, environment=None, port=None, host="127.0.0.1"):
        self.folder, self._command, self._address = folder, list(map(str, command)), (host, port)
        self._environment = environment or dict(os.environ)
        self.log = folder / f"{uuid.uuid4().hex[:8]}.log"
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.folder,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ready(self):
        def listens():
            assert self.process.poll() is None, self.log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(self._address) == 0

        eventually(listens, pause=0.2)
        return self

    def family(self):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)] if self.process.poll() is None else []
        return []

    def send(self, number):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        try:
            return self.ready()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exception):
        self.kill()


class Mlflow(Service):
    """`mlflow server`, which also keeps the artifacts."""

    def __init__(self, folder):
        port = free_port()
        self.uri = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
        command += ["--backend-store-uri", "sqlite:///server.db", "--workers", "1"]
        quiet = OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        super().__init__(folder, command, os.environ | quiet, port)


class S3(Service):
    """SeaweedFS, which checks keys, if `weed` is on the PATH. Otherwise moto's server."""

    KEY, SECRET = "test-key", "planted-s3-secret"

    def __init__(self, folder):
        port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
        }
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
        if shutil.which("weed"):
            command = [
                "weed",
                "server",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
            ]
            command += ["-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
            command += ["-volume.max=0", "-master.volumeSizeLimitMB=64"]
            parts = ("master", "volume", "filer")
            command += [f"-{part}.port{kind}={free_port()}" for part in parts for kind in ("", ".grpc")]
        super().__init__(folder, command, os.environ | self.environment, port)

    def bucket(self):
        """The URI of a new one."""
        name = uuid.uuid4().hex[:12]
        fs.S3FileSystem(
            access_key=self.KEY,
            secret_key=self.SECRET,
            region="us-east-1",
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        ).create_dir(name)
        return f"s3://{name}"
