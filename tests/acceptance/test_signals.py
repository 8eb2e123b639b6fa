"""A run that Ctrl-C, a scheduler or `timeout` stops."""

import os
import signal
import subprocess
import sys

import pytest

import orchestrator as orc
from tests.integration.test_faults import survivor  # noqa: F401 (a fixture)
from tests.support import tiny as tiny_data
from tests.support.commands import PATIENCE, eventually, everything_is_free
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
