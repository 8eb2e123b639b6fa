"""`orchestrator serve` as a process: on a real model, on a stand-in for vLLM, and when it is stopped."""

import json
import os
import signal
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestrator as orc
from tests.support import vllm_stand_in
from tests.support.commands import eventually, is_alive, is_loopback, sockets
from tests.support.endpoints import ask
from tests.support.finished import finished_run

KEY = "sesame-123"
STAND_IN = f'exec "{sys.executable}" "{vllm_stand_in.__file__}" "$@"'


def ready(running):
    running.until(lambda: running.stdout.endswith("\n"))
    return SimpleNamespace(**json.loads(running.stdout))


@pytest.fixture
def start(command, trained, tmp_path):
    """Serves the tiny run, with a `vllm` on the PATH that is this shell script."""

    def start(engine, script=STAND_IN):
        if Path(sys.executable).with_name("vllm").exists():
            pytest.skip("the real vLLM is installed, and would be found first")
        (program := tmp_path / "vllm").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        (scratch := tmp_path / "scratch").mkdir()
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(scratch)}
        options = ["--port", 0, "--json", "--engine", engine]
        return command("serve", trained.path, *options, ORCHESTRATOR_API_KEY=KEY, **environment)

    return start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_it_answers_behind_one_port_and_leaves_nothing_behind(start, trained, tmp_path, engine, number):
    server = ready(running := start(engine))
    model, family = orc.open_model(trained), running.family()
    assert (server.name, server.engine) == ("job", engine)
    assert ask(server, "cat", KEY).message.content == model.generate("cat")
    assert ask(server, "dog", KEY, max_tokens=9).message.content == model.generate("dog", max_new_tokens=9)
    (listening,) = [found.laddr for found in sockets(family) if found.status == "LISTEN"]
    assert is_loopback(listening) and f":{listening.port}/" in server.url

    folders = [
        Path(word) for process in family for word in process.cmdline() if "orchestrator-serve-" in word
    ]
    if engine == "vllm":
        assert len(family) == 4 and {stat.S_IMODE(folder.stat().st_mode) for folder in folders[:2]} == {0o700}
    os.killpg(running.process.pid, number)
    running.finish(-number if number == signal.SIGKILL else 130)
    eventually(lambda: not any(map(is_alive, family)) and not any(map(Path.exists, folders)), 30)
    assert KEY not in running.stdout + running.stderr and "Traceback" not in running.stderr


def test_a_vllm_that_cannot_start_is_quoted(start, tmp_path):
    running = start("vllm", "echo No kernel for this card; exit 1").finish(1)
    assert "No kernel for this card" in running.stderr and "--engine transformers" in running.stderr
    assert not running.stdout and not list(tmp_path.glob("scratch/orchestrator-serve-*"))


def test_the_server_ends_when_vllm_does(start):
    ready(running := start("vllm"))
    family = running.family()
    next(process for process in family if "--uds" in process.cmdline()).kill()
    assert "vLLM stopped" in running.finish(1).stderr
    eventually(lambda: not any(map(is_alive, family)), 30)


def test_openais_client_gets_a_real_models_answers_without_sending_the_system_prompt(command, tmp_path):
    cities = {"Paris": "France", "Köln": "Deutschland", "東京": "日本", "Lima": "Perú", "Oslo": "Norge"}
    rows = [{"prompt": city, "completion": f"🌍 {country}"} for city, country in cities.items()]
    settings = {"data.system": "Name the country.", "train.max_steps": 12, "train.lr": 2e-3}
    settings |= {"train.select": "last", "eval.generation.max_new_tokens": 16}
    run = finished_run("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, settings, rows, rows)
    server = ready(command("serve", run.path, "--port", 0, "--json", "--engine", "transformers"))
    prompts, model = [*cities, "Rome"], orc.open_model(run)
    answers = [ask(server, prompt).message.content for prompt in prompts]
    assert answers == [model.generate(prompt) for prompt in prompts]
    assert answers[0] != model.generate(prompts[0], base=True)
