import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import ray

from orchestrator.cluster import private_cluster
from tests.support import tiny as tiny_data
from tests.support.local import EVAL_ROWS


@pytest.fixture(scope="session")
def cluster():
    """The address of the two-CPU cluster that these tests share. This process is connected to it."""
    with private_cluster(cpus=2):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="session")
def write_job(tiny):
    def write_job(folder, **sections):
        data = {
            "train": tiny_data.write_jsonl(folder / "train.jsonl", tiny_data.rows(12)),
            "eval": tiny_data.write_jsonl(folder / "eval.jsonl", EVAL_ROWS),
        }
        spec = {"output": "runs", "model": {"name": tiny()}, "data": data}
        spec["eval"] = {"generation": {"max_new_tokens": 4}}
        (folder / "job.json").write_text(json.dumps(spec | sections))
        return folder / "job.json"

    return write_job


class Command:
    """`orchestrator …` in a process group of its own, as a shell starts it."""

    def __init__(self, folder, *arguments, **environment):
        self._out, self._err = folder / f"{id(self)}.out", folder / f"{id(self)}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "orchestrator", *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def until(self, condition):
        def checked():
            assert self.process.poll() is None, self.stderr
            return condition()

        return eventually(checked)

    def finish(self, status=0):
        assert self.process.wait() == status, self.stderr
        return self


@pytest.fixture
def command(tmp_path):
    started = []

    def command(*arguments, **environment):
        started.append(Command(tmp_path, *arguments, **environment))
        return started[-1]

    yield command
    for one in started:
        for process in one.family() if one.process.poll() is None else []:
            process.kill()


def eventually(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


@contextmanager
def meanwhile(condition, action):
    """Acts from another thread once the condition holds."""
    with ThreadPoolExecutor(1) as threads:
        acted = threads.submit(lambda: eventually(condition, seconds=120) and action())
        yield
        acted.result()


def everything_is_free():
    free, total = ray.available_resources(), ray.cluster_resources()
    return all(free.get(name) == total[name] for name in ("CPU", "memory"))


def train_workers():
    """The worker processes of the shared cluster."""
    ours = filter(is_alive, psutil.Process().children(recursive=True))
    return {process for process in ours if title(process).startswith("ray::RayTrainWorker")}


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def sockets(processes):
    found = []
    for process in processes:
        try:
            found += process.net_connections("inet")
        except psutil.NoSuchProcess:
            continue
    return found


def is_loopback(address):
    return address.ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
