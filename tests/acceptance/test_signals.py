"""A run that Ctrl-C, a scheduler or `timeout` stops."""

import os
import signal

import orchestrator as orc
from tests.integration.test_faults import survivor  # noqa: F401 (a fixture)
from tests.support.commands import eventually, everything_is_free
from tests.support.receiver import Receiver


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
