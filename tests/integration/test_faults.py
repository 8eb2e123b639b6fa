"""G4 through the command line, and what users are told when things go wrong."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import orchestrator as orc
from tests.integration.conftest import everything_is_free
from tests.integration.replay import alone, assert_mirrored, metrics
from tests.support import local
from tests.support.commands import eventually, is_alive, is_loopback, meanwhile, sockets, title, train_workers
from tests.support.processes import fresh_process_loss
from tests.support.receiver import Receiver
from workers.contract.checkpoint import Checkpoints
from workers.storage import Folder

pytestmark = pytest.mark.slow

STEPS = 800


def test_a_run_survives_signals_a_killed_worker_and_a_killed_driver(cluster, write_job, command, tmp_path):
    job = write_job(
        tmp_path,
        lora={"r": 2, "dropout": 0.2},
        train={"batch_size": 5, "max_steps": STEPS, "checkpoint_every": 50, "select": "last"},
        compute={"cpus_per_worker": 1},
    )
    folder = tmp_path / "runs/job"
    checkpoints = Checkpoints(Folder(str(folder / "trials/t001")))

    def saved():
        return max(checkpoints.steps(), default=0)

    # Ctrl-C on the shared cluster, sent as a terminal sends it.
    first = command("run", job, "--address", cluster, "train.checkpoint_every=7")
    first.until(saved)
    assert orc.open_run(folder).status == "running"
    os.killpg(first.process.pid, signal.SIGINT)
    assert first.finish(130).stderr.endswith("Interrupted. Run the same command to resume.\n")
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    interrupted = orc.open_run(folder)
    child = interrupted.trials[0].mlflow_run_id
    assert (interrupted.status, client.get_run(child).info.status) == ("interrupted", "KILLED")
    assert saved() == len(client.get_metric_history(child, "loss"))  # no step was lost
    assert eventually(everything_is_free)

    # SIGTERM, sent twice as `timeout` does, on a cluster of its own.
    reached = saved()
    with Receiver() as receiver:
        hooks = "hooks=[{type: webhook, url_env: CHAT, when: [interrupted]}]"
        terminated = command("run", job, hooks, CHAT=receiver.url)
        terminated.until(lambda: saved() > reached)
        terminated.process.terminate()
        terminated.until(lambda: "Stopping after this step" in terminated.stderr)
        terminated.process.terminate()
        terminated.finish(130)
    assert (
        [call.body["status"] for call in receiver.calls] == [orc.open_run(folder).status] == ["interrupted"]
    )
    assert saved() == len(client.get_metric_history(child, "loss"))

    # On a cluster of its own, with an empty home folder; then the driver is killed.
    (tmp_path / "home").mkdir()
    reached = saved()
    second = command("run", job, HOME=str(tmp_path / "home"), RAY_AUTH_TOKEN="")
    second.until(lambda: saved() > reached + 50)
    family = second.family()
    open_sockets = sockets(family)
    names = [title(process) for process in family]
    second.until(lambda: client.get_run(child).info.status == "RUNNING")
    second.process.kill()
    assert len([found for found in open_sockets if found.status == psutil.CONN_LISTEN]) > 5
    assert [found for found in open_sockets if not is_loopback(found.raddr or found.laddr)] == []
    assert any("gcs_server" in name for name in names)
    assert not any("dashboard/dashboard.py" in name for name in names)  # it would query cloud metadata
    assert not (tmp_path / "home/ray_bootstrap_config.yaml").exists()
    assert eventually(lambda: not any(map(is_alive, family)))
    assert client.get_run(child).info.status == "RUNNING"
    assert json.loads(command("status", folder, "--json").finish().stdout)[0]["status"] == "interrupted"
    assert [found.info.status for found in client.search_runs(["1"])] == ["KILLED"] * 2

    # Back on the shared cluster, where a worker is killed.
    reached = saved()
    third = command("run", job, "--address", cluster, "--json")
    third.until(lambda: saved() > reached + 50)
    (worker,) = train_workers()
    worker.kill()
    assert json.loads(third.finish().stdout)["status"] == "finished"
    assert "Starting again from the last checkpoint" in third.stderr
    assert all(line.startswith("[") for line in third.stderr.splitlines())  # ours alone; Ray's are in the log
    assert "RayTrainWorker" in (folder / "ray.log").read_text()

    run = orc.open_run(folder)
    history, weights = alone(orc.load_spec(job), {}, tmp_path / "unbroken", STEPS)
    assert local.without_times(metrics(run, run.best)) == local.without_times(history)
    assert local.identical(local.tensors(folder / "adapter"), weights)
    assert sorted(point.step for point in client.get_metric_history(child, "loss")) == list(
        range(1, STEPS + 1)
    )
    assert [found.info.status for found in client.search_runs(["1"])] == ["FINISHED"] * 2


def test_more_workers_than_the_cluster_has_is_refused_at_once(cluster, write_job, tmp_path):
    with pytest.raises(orc.InputError, match=r"compute\.workers is 8, but the cluster has room for 2"):
        orc.run(write_job(tmp_path, compute={"workers": 8}))


@pytest.fixture(scope="module")
def zero3(cluster, write_job, tmp_path_factory):
    """A session, and a sweep of two trials on two ZeRO-3 workers."""
    if sys.platform != "linux":
        pytest.skip("DeepSpeed is installed on Linux only")
    job = write_job(
        tmp_path_factory.mktemp("zero3"),
        train={"batch_size": 11, "max_steps": 2, "lr": 1e-2},  # the second step has one example
        sweep={"space": {"lora.r": [3, 4]}, "search": "tpe", "scheduler": "none"},
        compute={"workers": 2, "strategy": "zero3"},
    )
    with orc.session() as session:
        yield session, orc.load_spec(job)


def test_a_zero3_sweep_on_two_workers_equals_each_trial_alone_on_one(zero3, tmp_path):
    session, spec = zero3
    run = session.run(spec)
    assert [trial.status for trial in run.trials] == ["finished"] * 2
    for trial in run.trials:
        history, weights = alone(spec, trial.params, tmp_path / trial.id, until=2)
        local.assert_same_training(metrics(run, trial), history)
        assert {k: v.shape for k, v in local.tensors(trial.path).items()} == {
            k: v.shape for k, v in weights.items()
        }
    loss = fresh_process_loss(Path(run.path, "adapter"), local.EVAL_ROWS, tmp_path)
    assert loss == pytest.approx(run.best.eval_loss, rel=1e-5)


def test_two_trials_on_two_workers_are_two_mlflow_runs_across_a_restart(zero3):
    session, spec = zero3
    spec = orc.load_spec(spec, {"name": "restarted", "train.max_steps": 16, "train.batch_size": 2})
    folder = Path(spec.output, "restarted")
    with (
        meanwhile((folder / "trials/t002").exists, lambda: orc.cancel(folder)),
        pytest.raises(orc.RunError, match="was cancelled"),
    ):
        session.run(spec)
    assert [trial.status for trial in orc.open_run(folder).trials] == ["finished", "running"]
    assert_mirrored(session.run(spec), f"sqlite:///{spec.output}/mlflow.db")
