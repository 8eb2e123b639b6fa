"""Ray Jobs on a head and two nodes, with S3, an MLflow server and a token."""

import json
import pickle
import re
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient
from ray.job_submission import JobSubmissionClient
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from tests.integration.replay import alone, assert_mirrored, metrics
from tests.support import local
from tests.support.clusters import TOKEN, Cluster
from tests.support.commands import eventually
from tests.support.processes import free_port
from tests.support.servers import S3, Mlflow
from workers.contract.checkpoint import Checkpoints
from workers.storage import Folder, files_under

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs 127.0.0.2")]

SECRETS = (TOKEN, S3.SECRET, "planted-hub-token", "planted-mlflow-password")


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    server = Mlflow(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.kill()


@pytest.fixture(scope="module")
def nodes(s3, tracker, tmp_path_factory):
    uri = tracker.uri.replace("://", f"://me:{SECRETS[3]}@")
    secrets = s3.environment | {"HF_TOKEN": SECRETS[2], "MLFLOW_TRACKING_URI": uri}
    with Cluster(tmp_path_factory.mktemp("cluster"), secrets) as cluster:
        cluster.add_nodes(2)
        tracker.ready()
        yield cluster


def saved(run, trial="t001"):
    return max(Checkpoints(Folder(run) / "trials" / trial).steps(), default=0)


def assert_no_secret_in(*folders, text=""):
    contents = {"the text": text.encode()}
    for folder in folders:
        with Folder(str(folder)).fetched() as here:
            files = files_under(here)
            assert files
            contents |= {file: file.read_bytes() for file in files}
    assert [name for name, content in contents.items() if any(s.encode() in content for s in SECRETS)] == []


def test_a_submitted_sweep_outlives_a_node_and_equals_an_undisturbed_one(
    nodes, tracker, bucket, write_job, tmp_path
):
    (work := tmp_path / "work").mkdir()
    job = write_job(
        work,
        output=f"{bucket}/runs",
        data={"train": "train.jsonl", "eval": f"{bucket}/data/*.jsonl"},
        lora={"dropout": 0.1},
        train={"batch_size": 3, "max_steps": 100, "checkpoint_every": 10},
        sweep={"search": "grid", "scheduler": "none", "space": {"lora.r": [2, 4], "train.lr": [1e-3, 1e-2]}},
        tracking={"register": "winner"},
    )
    Folder(f"{bucket}/data").write("eval.jsonl", (work / "eval.jsonl").read_bytes())
    address, folder = f"--address={nodes.url}", f"{bucket}/runs/job"

    def submit(name, *options):
        entry = ["--", "python", "-m", "orchestrator", "run", "job.json"]
        return nodes.ray(
            "job",
            "submit",
            address,
            f"--submission-id={name}",
            "--working-dir",
            ".",
            *options,
            *entry,
            cwd=work,
        )

    def progressed():
        assert (status := submitted.status()) in ("pending", "running"), (status, submitted.logs())
        training = [trial for trial in (Folder(folder) / "trials").names() if saved(folder, trial)]
        return len(training) == len(nodes.workers()) == 2  # an ended trial has no checkpoint

    assert submit("sweep", "--no-wait").returncode == 0
    submitted = orc.open_job("sweep", url=nodes.url)
    eventually(progressed, pause=0.3)
    assert orc.open_run(folder).status == "running"
    nodes.kill_node(nodes.nodes[0])
    eventually(lambda: submitted.status() != "running", pause=2)
    log = submitted.logs()
    assert submitted.status() == "finished", log
    assert "Starting again from the last checkpoint" in log and f"Adapter: {folder}/adapter" in log
    assert "Traceback" not in log and "\x1b" not in log

    run, spec = orc.open_run(folder), orc.load_spec(job)
    assert [trial.status for trial in run.trials] == ["finished"] * 4
    for trial in run.trials:
        history, weights = alone(spec, trial.params, tmp_path / trial.id, 100)
        assert local.without_times(metrics(run, trial)) == local.without_times(history)
        with Folder(trial.path).fetched() as adapter:
            assert local.identical(local.tensors(adapter), weights)
    assert_mirrored(run, tracker.uri)
    assert (
        MlflowClient(tracker.uri, tracker.uri).get_model_version("winner", 1).run_id == run.best.mlflow_run_id
    )
    assert isinstance(run.generate("one two"), str)
    assert run.best.id in run.report(tmp_path).read_text()
    assert re.search(r"job +finished", CliRunner().invoke(app, ["status", f"{bucket}/runs"]).stdout)

    again = submit("again")
    assert again.returncode == 0 and "is already finished" in again.stdout
    listing = nodes.ray("job", "list", address).stdout
    assert "sweep" in listing and "RayTrainWorker" in Folder(folder).read("ray.log").decode()
    assert_no_secret_in(
        bucket, tracker.folder, nodes.folder, nodes.state / "session_latest/logs", text=listing + log
    )


def test_a_job_is_submitted_stopped_reattached_and_resumed(nodes, bucket, write_job, command, tmp_path):
    name = "a b; touch $HOME'x' `id`"
    (tmp_path / ".gitignore").write_text("*")
    (tmp_path / "scores.py").write_text("def seven(completions): return [7] * len(completions)")
    scored = {"metrics": [{"function": "scores.py:seven"}], "generation": {"max_new_tokens": 2}}
    train = {"batch_size": 3, "max_steps": 400, "checkpoint_every": 10}
    file = write_job(tmp_path, name=name, output=f"{bucket}/runs", eval=scored, train=train)
    folder = f"{bucket}/runs/{name}"

    first = orc.submit(file, url=nodes.url)
    with pytest.raises(TimeoutError):
        first.wait(timeout=0)
    eventually(lambda: saved(folder) or first.status() == "failed", pause=0.2)
    same = pickle.loads(pickle.dumps(orc.open_job(first.id, url=nodes.url)))
    assert same.cancel() and (first.status(), first.cancel()) == ("interrupted", False), first.logs()
    with pytest.raises(orc.RunError, match="Submit it again to resume"):
        first.wait()
    assert orc.open_run(folder).status == "interrupted" and 0 < saved(folder) < 400

    resumed = command("run", file, "--submit", nodes.url, "--json", RAY_ADDRESS="http://127.0.0.1:1").finish()
    assert f"Resuming {folder}." in resumed.stderr
    run = orc.open_job(re.search(r"Submitted (\S+)\.", resumed.stderr)[1], url=nodes.url).wait()
    assert run.to_dict() == json.loads(resumed.stdout) == orc.open_run(folder).to_dict()
    assert (run.name, run.best.steps, run.best.metrics) == (name, 400, {"seven": 7})


def test_kuberays_entry_point_ends_a_cancelled_or_refused_job_as_stopped(nodes, bucket, write_job, tmp_path):
    """KubeRay retries the jobs that Ray calls FAILED, and no others."""
    client = JobSubmissionClient(nodes.url, headers={"Authorization": f"Bearer {TOKEN}"})

    def start(variables=None, **sections):
        file = write_job(tmp_path, **{"output": f"{bucket}/runs"} | sections)
        entrypoint = f"exec python -m orchestrator.jobs.kuberay {file}"
        return client.submit_job(entrypoint=entrypoint, runtime_env={"env_vars": variables or {}})

    def ending(job):
        eventually(lambda: client.get_job_status(job).is_terminal(), pause=0.5)
        return client.get_job_status(job)

    typo = start(trian={})
    assert ending(typo) == "STOPPED" and "Did you mean train" in client.get_job_logs(typo)
    outage = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    assert ending(start(outage)) == "FAILED"
    long = start(train={"max_steps": 10**5, "checkpoint_every": 10})
    eventually(lambda: saved(f"{bucket}/runs/job") or client.get_job_status(long).is_terminal(), pause=0.5)
    assert orc.cancel(f"{bucket}/runs/job") and ending(long) == "STOPPED"


def test_an_output_that_a_node_does_not_see_is_refused_before_training(nodes, write_job, tmp_path):
    job = orc.submit(write_job(tmp_path, output=str(nodes.private / "runs")), url=nodes.url)
    with pytest.raises(orc.InputError, match=r"output: the node 127\.0\.0\.\d .* does not see .* Name s3://"):
        job.wait()
    assert job.status() == "failed" and not Path(nodes.private, "runs/job").exists()


def test_a_wrong_token_and_a_wrong_id_are_named(nodes, write_job, command, tmp_path):
    job = write_job(tmp_path, output="s3://bucket/runs")
    refused = command("run", job, "--submit", nodes.url, RAY_AUTH_TOKEN="another").finish(2)
    assert "wants another token" in refused.stderr and "Traceback" not in refused.stderr
    with pytest.raises(orc.InputError, match="has no such job"):
        orc.open_job("nothing", url=nodes.url)
