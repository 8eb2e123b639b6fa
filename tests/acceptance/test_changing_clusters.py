"""Clusters that shrink and grow, and a store that goes away."""

import json
import signal
import sys

import pytest

import orchestrator as orc
from tests.integration.replay import alone, metrics
from tests.support import local
from tests.support.clusters import Autoscaling, Cluster
from workers.contract.checkpoint import Checkpoints
from workers.storage import Folder

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs 127.0.0.2")]


def saved(run):
    return max(Checkpoints(Folder(str(run)) / "trials/t001").steps(), default=0)


def test_two_workers_go_on_as_one_when_a_node_is_gone_for_good(write_job, command, tmp_path):
    train = {"batch_size": 4, "max_steps": 60, "checkpoint_every": 2, "lr": 1e-4}
    job = write_job(tmp_path, train=train, compute={"workers": 2})
    with Cluster(tmp_path) as cluster:
        cluster.add_nodes(2)
        driver = command("run", job, "--address", cluster.address, **cluster.environment)
        driver.until(lambda: saved(tmp_path / "runs/job"))
        cluster.kill_node(cluster.nodes[0])
        driver.finish()
    assert "Waiting for the cluster to grow, for 2 workers" in driver.stderr
    assert "The cluster has shrunk. Going on with 1 worker with 1 CPU." in driver.stderr
    run = orc.open_run(tmp_path / "runs/job")
    local.assert_same_training(
        metrics(run, run.best), alone(orc.load_spec(job), {}, tmp_path / "alone", 60)[0]
    )


def test_an_autoscaling_cluster_is_waited_for(write_job, command, tmp_path):
    """Ray's own autoscaler, with its provider of nodes on this machine."""
    job = write_job(tmp_path, compute={"workers": 2})
    command("run", job, "name=first", "compute.workers=1").finish()  # or nodes would come for the data's sake
    with Autoscaling(tmp_path) as cluster:
        driver = command("run", job, "--address", cluster.address, **cluster.environment).finish()
    assert "Waiting for the cluster to grow, for 2 workers" in driver.stderr
    assert orc.open_run(tmp_path / "runs/job").status == "finished"


def test_an_outage_of_the_store_ends_the_run_and_costs_no_trial(s3, bucket, write_job, command, tmp_path):
    job = write_job(
        tmp_path,
        output=bucket,
        compute={"cpus_per_worker": 1},
        train={"batch_size": 3, "max_steps": 300, "checkpoint_every": 5},
    )
    first = command("run", job, AWS_MAX_ATTEMPTS="1")
    first.until(lambda: saved(f"{bucket}/job"))
    s3.send(signal.SIGSTOP)
    try:
        first.finish(1)
    finally:
        s3.send(signal.SIGCONT)
    assert "cannot be reached" in first.stderr and "Traceback" not in first.stderr
    assert json.loads(command("run", job, "--json").finish().stdout)["status"] == "finished"
    run = orc.open_run(f"{bucket}/job")
    history, _ = alone(orc.load_spec(job), {}, tmp_path / "alone", 300)
    assert local.without_times(metrics(run, run.best)) == local.without_times(history)
