"""Real llama.cpp and Ollama on loopback, as a user would run them. A test that lacks one is skipped."""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests
import torch

from orchestrator.inference.gguf.tools import find_tools
from tests.support.commands import eventually
from tests.support.processes import free_port
from workers.errors import InputError


def tools_or_skip():
    try:
        return find_tools(None, with_server=True)
    except InputError as error:
        pytest.skip(str(error).splitlines()[0] + " See docs/gguf.md.")


class Server:
    def __init__(self, port, env):
        self.url, self.env = f"http://127.0.0.1:{port}", env
        self.session = requests.Session()
        self.session.trust_env = False

    def post(self, route, **request):
        response = self.session.post(self.url + route, json=request)
        assert response.ok, response.text
        return response.json()

    def answer(self, prompt, **request):
        """Through OpenAI's route, with no system prompt and no setting."""
        messages = [{"role": "user", "content": prompt}]
        return self.post("/v1/chat/completions", messages=messages, **request)["choices"][0]["message"][
            "content"
        ]

    def is_up(self, route):
        with suppress(requests.ConnectionError):
            return self.session.get(self.url + route).ok
        return False


class Ollama(Server):
    def create(self, name, modelfile):
        done = subprocess.run(["ollama", "create", name, "-f", modelfile], env=self.env, capture_output=True)
        assert not done.returncode, done.stderr.decode()

    def chat(self, name, messages, **request):
        options = {"num_thread": torch.get_num_threads()}
        return self.post("/api/chat", model=name, messages=messages, stream=False, options=options, **request)

    def rendered(self, name, messages):
        return self.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextmanager
def _started(server, command, route, folder):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, env=server.env, stdout=log, stderr=log, cwd=folder)
    try:
        eventually(lambda: process.poll() is not None or server.is_up(route))
        assert process.poll() is None, (folder / f"{command[0]}.log").read_text()
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def running_ollama(folder):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    port = free_port()
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    env |= {"OLLAMA_MODELS": str(folder / "models"), "OLLAMA_MAX_LOADED_MODELS": "1"}
    return _started(Ollama(port, env), ["ollama", "serve"], "/api/version", folder)


def running_llama_server(report, folder):
    """Runs the command that the export printed."""
    port, server = free_port(), tools_or_skip().server
    env = os.environ | {"PATH": f"{server.parent}{os.pathsep}{os.environ['PATH']}"}
    command = shlex.split(report.gguf.commands(Path(report.path))[0])
    command += ["--port", str(port), "--threads", str(torch.get_num_threads())]
    return _started(Server(port, env), command, "/health", folder)
