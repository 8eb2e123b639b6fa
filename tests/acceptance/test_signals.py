"""A run that Ctrl-C, a closed terminal, a scheduler or `timeout` stops."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

import orchestrator as orc
from tests.integration.test_faults import survivor  # noqa: F401 (a fixture)
from tests.support import tiny as tiny_data
from tests.support.commands import PATIENCE, OnTerminal, eventually, everything_is_free, is_alive
from tests.support.receiver import Receiver

INTERRUPTED_TWICE = """
import os, signal, sys, threading, time, traceback
import orchestrator as orc

def press_twice():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.5)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=press_twice, daemon=True).start()
try:
    orc.run("job.json")
except KeyboardInterrupt:
    stacks = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    print(sorted({frame.f_code.co_name for frame in stacks if "/ray/" in frame.f_code.co_filename}))
"""


def test_ctrl_c_loses_no_step_and_frees_the_cluster(survivor, cluster, command):  # noqa: F811
    running = survivor.advance(command, "--address", cluster, "train.checkpoint_every=7")
    assert orc.open_run(survivor.folder).status == "running"
    os.killpg(running.process.pid, signal.SIGINT)  # as a terminal sends it
    assert running.finish(130).stderr.endswith("Interrupted. Run the same command to resume.\n")
    assert orc.open_run(survivor.folder).status == "interrupted"
    assert survivor.mlflow_statuses() == ["KILLED"] * 2
    assert survivor.saved_step() == len(survivor.logged_steps())
    assert eventually(everything_is_free)


def test_sigterm_sent_twice_loses_no_step_and_calls_the_hook(survivor, command):  # noqa: F811
    with Receiver() as receiver:
        hooks = "hooks=[{type: webhook, url_env: CHAT, when: [interrupted]}]"
        running = survivor.advance(command, hooks, CHAT=receiver.url)
        running.process.terminate()
        running.until(lambda: "Stopping after this step" in running.stderr)
        running.process.terminate()  # as `timeout` does
        running.finish(130)
    assert [call.body["status"] for call in receiver.calls] == ["interrupted"]
    assert orc.open_run(survivor.folder).status == "interrupted"
    assert survivor.saved_step() == len(survivor.logged_steps())


def test_a_closed_terminal_loses_no_step_though_ray_runs_on_it_too(survivor, command):  # noqa: F811
    running = survivor.advance(command, "train.checkpoint_every=7", kind=OnTerminal)
    family, saved = running.family(), survivor.saved_step()
    running.until(lambda: len(survivor.logged_steps()) > saved)
    running.close_terminal()
    running.finish(130)
    assert json.loads((survivor.folder / "result.json").read_text())["status"] == "interrupted"
    assert survivor.saved_step() == len(survivor.logged_steps()) > saved
    assert eventually(lambda: not any(map(is_alive, family)))


def test_a_run_piped_into_head_finishes(write_job, tmp_path):
    line = f"{shlex.quote(sys.executable)} -m orchestrator run job.json 2>&1 | head -1"
    write_job(tmp_path)
    assert subprocess.call(["bash", "-o", "pipefail", "-c", line], cwd=tmp_path) == 0
    assert orc.open_run(tmp_path / "runs/job").status == "finished"


@pytest.mark.parametrize("hang", ["time.sleep(10**6)", "re.match('(a+)+$', 'a' * 99 + 'b')"], ids=["", "GIL"])
def test_a_metric_that_hangs_is_named_and_cancel_ends_it(hang, write_job, command, tmp_path):
    source = "import os, re, time\ncalls = []\ndef judge(prompts, completions):\n    calls.append(1)\n"
    source += f"    if len(calls) == 2 and os.path.exists({str(gate := tmp_path / 'gate')!r}): {hang}\n"
    (tmp_path / "judge.py").write_text(source + "    return [1] * len(prompts)\n")
    scoring = {"metrics": [{"function": "judge.py:judge"}], "generation": {"max_new_tokens": 2}}
    job = write_job(tmp_path, eval=scoring, train={"max_steps": 6, "eval_every": 6})
    gate.touch()
    running = command("run", job)
    running.until(lambda: "Waiting for judge (eval.metrics) to return" in running.stderr)
    assert (tmp_path / "runs/job/trials/t001/checkpoints/step-000006").exists()
    assert orc.cancel(tmp_path / "runs/job")
    running.finish(130)
    gate.unlink()
    assert json.loads(command("run", job, "--json").finish().stdout)["best"]["metrics"] == {"judge": 1}


@pytest.mark.parametrize("moment", ["runs/job/generation.json", "stuck"], ids=["starting", "training"])
def test_a_second_ctrl_c_leaves_no_thread_inside_ray(moment, tiny, write_job, tmp_path):
    """Such a thread would end a notebook's kernel, or start a default cluster in it."""
    hang = f"import time; open({str(tmp_path / 'stuck')!r}, 'w').close(); time.sleep({PATIENCE})"
    model = tiny_data.break_training(tiny(), tmp_path / "hanging", hang)
    write_job(tmp_path, model={"name": model, "trust_remote_code": True})
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_TWICE, moment],
        cwd=tmp_path,
        env=os.environ | {"RAY_ENABLE_AUTO_CONNECT": "0"},  # so that a failure starts no cluster
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
    assert orc.open_run(tmp_path / "runs/job").status == "interrupted"
