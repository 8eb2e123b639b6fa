"""A run's registered model behind a real `mlflow models serve`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import date
from pathlib import Path

import requests

import orchestrator as orc
from tests.support import tiny as tiny_data
from tests.support.processes import free_port
from tests.support.served import SYSTEM, TEMPLATE, TOOLS

TEXTS = ["red", "cat dog"]


def test_the_server_answers_as_the_run_does(tiny, cluster, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    rows = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": word[::-1]}]}
        | {"system": SYSTEM, "tools": TOOLS}
        for word in tiny_data.WORDS
    ]
    tree = {"name": "served", "output": tmp_path, "tracking": {"register": "served"}}
    tree |= {"model": {"name": tiny(), "chat_template": template}, "train": {"max_steps": 4, "lr": 0.01}}
    tree |= {"data": {"train": tiny_data.write_jsonl(tmp_path / "rows.jsonl", rows)}}
    run = orc.run(tree | {"eval": {"generation": {"max_new_tokens": 12}}}, progress=False)
    settings, identity = (
        json.loads(Path(run.path, name).read_text()) for name in ("generation.json", "run.json")
    )
    assert (settings["system"], json.loads(settings["tools"])) == (SYSTEM, TOOLS)
    assert date.fromisoformat(identity["template_date"]) <= date.today()

    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    own = {"messages": chats[0], "system": "Mine", "tools": []}
    answers, (with_its_own,) = run.generate(TEXTS), run.generate([own])
    assert len({*answers, with_its_own}) > 1
    address = f"127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", run.registered_model]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    server = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)

    def post(body):
        return requests.post(f"http://{address}/invocations", json=body, timeout=120)

    try:
        while True:
            assert server.poll() is None
            with suppress(requests.ConnectionError):
                if requests.get(f"http://{address}/ping", timeout=120).ok:
                    break
            time.sleep(1)
        for body, expected in [
            ({"inputs": TEXTS}, answers),
            ({"inputs": chats}, answers),
            ({"inputs": chats[1]}, answers[1:]),
            ({"instances": [{"prompt": text} for text in TEXTS]}, answers),
            ({"dataframe_split": {"columns": ["messages"], "data": [[chat] for chat in chats]}}, answers),
            ({"dataframe_records": [own, {"prompt": TEXTS[1]}]}, [with_its_own, answers[1]]),
            ({"inputs": [own]}, [with_its_own]),
        ]:
            assert post(body).json() == {"predictions": expected}, body
        assert post(own).json() == [with_its_own]
        for body in ({"inputs": [3]}, {"inputs": [{"a": "red", "b": "cat"}]}, {"messages": []}):
            assert post(body).status_code == 400, body
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
