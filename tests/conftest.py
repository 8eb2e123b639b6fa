import json
import os
import signal
import socket
from contextlib import ExitStack
from functools import cache

import pytest

import workers  # noqa: F401 (before any test imports PEFT, which would otherwise reach for the Hub)

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_AUTH_TOKEN": "planted-ray-token",  # Ray reads it once in a process
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or the other xdist process starves Ray's workers
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
for name in ("MLFLOW_TRACKING_URI", "ORCHESTRATOR_OUTPUT", "RAY_ADDRESS"):
    os.environ.pop(name, None)

# A suite started with `&` ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val, argname):
    """xdist needs the same ids in each process, and an archive's bytes hold the time that it was made."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """Keeps the tests of a file in one xdist process, and all that need the Ray cluster in the same one."""
    on_cluster = {item.path for item in items if "cluster" in item.fixturenames}
    for item in items:
        group = "cluster" if item.path in on_cluster else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def cluster():
    """The address of the two-CPU cluster that tests share. This process is connected to it.

    On a machine with no GPU it reports one, as Ray does on a Mac, and every job must do without.
    """
    import ray
    import torch

    from orchestrator.cluster.connection import private_cluster
    from orchestrator.process import temporary_env

    with ExitStack() as stack:
        with temporary_env({} if torch.cuda.is_available() else {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}):
            stack.enter_context(private_cluster(cpus=2))
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a small random model, with a tokenizer and a chat template."""
    from tests.support.tiny import save_model

    return cache(lambda architecture="llama": save_model(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """seeing("qwen") is the folder of a small random vision-language model, with its processor."""
    from tests.support.tiny_vision import save_model

    return cache(lambda family="smolvlm": save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def write_job(tiny):
    from tests.support import tiny as tiny_data
    from tests.support.local import EVAL_ROWS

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


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run, which no test may change."""
    from tests.support.finished import finished_run

    settings = {"data.system": "sun", "train.max_steps": 8, "train.lr": 0.02}
    return finished_run(tiny(), tmp_path_factory.mktemp("trained"), settings)


@pytest.fixture
def command(tmp_path):
    from tests.support.commands import Command

    started = []

    def command(*arguments, kind=Command, **environment):
        started.append(kind(tmp_path, *arguments, **environment))
        return started[-1]

    yield command
    for running in started:
        for process in running.family() if running.process.poll() is None else []:
            process.kill()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.servers import S3

    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in, which this process's client takes for the Hub."""
    from tests.support.hub import Hub

    def loopback_only(host, *rest, look_up=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", "localhost"), f"a request was bound for {host}"
        return look_up(host, *rest, **options)

    with Hub() as server:
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # which keeps its first endpoint
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server


@pytest.fixture
def bucket(s3, monkeypatch, tmp_path):
    """The URI of an empty bucket, which this process has the keys of."""
    for name, value in (s3.environment | {"XDG_STATE_HOME": str(tmp_path / "state")}).items():
        monkeypatch.setenv(name, value)
    return s3.bucket()


@pytest.fixture
def invoke(tiny, tmp_path):
    """Saves rows, bytes or text as a data file, and gives a spec for it to the command."""
    from typer.testing import CliRunner

    from orchestrator.cli import app
    from tests.support import tiny as tiny_data

    def invoke(content, *arguments, name="rows.jsonl", template=None, command=("preview", "--rows", "all")):
        path = tmp_path / name
        if isinstance(content, list):
            tiny_data.write_jsonl(path, content)
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        model = {"name": tiny()}
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            model["chat_template"] = "chat.jinja"
        (tmp_path / "job.json").write_text(json.dumps({"model": model, "data": {"train": name}}))
        return CliRunner().invoke(app, [*command, str(tmp_path / "job.json"), *arguments])

    return invoke


@pytest.fixture
def show(invoke):
    """Each example's sequences."""

    def show(content, *arguments, **options):
        done = invoke(content, "--json", *arguments, **options)
        assert done.exit_code == 0, (done.stderr, done.exception)
        return [json.loads(line)["sequences"] for line in done.stdout.splitlines()]

    return show
