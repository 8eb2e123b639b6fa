"""A whole sweep on real Ray Tune, Ray Train and MLflow, and what can be done with it afterwards."""

import json
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient
from ray import tune
from ray.tune.registry import get_trainable_cls
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.sweep.tuner import registered_trainable
from tests.integration.replay import alone, assert_mirrored, metrics
from tests.support import eval_sets, local, plain, tiny
from tests.support.commands import eventually, everything_is_free, is_alive, is_loopback, sockets
from tests.support.local import without_times
from tests.support.processes import free_port, fresh_process_loss

pytestmark = pytest.mark.slow

# In grid order: a good rate, one that blows up, and one too low to keep up.
SPACE = {"lora.r": [4], "lora.alpha": [8, 9], "train.lr": [1e-2, 1e30, 1e-6]}
SCORES = ["eval_loss", "eval_chat_loss"]


@pytest.fixture(scope="module")
def swept(cluster, write_job, tmp_path_factory):
    """A sweep of three trials, then extended to six on two groups."""
    folder = tmp_path_factory.mktemp("sweep")
    tiny.write_jsonl(folder / "chat.jsonl", [*eval_sets.ROWS, *tiny.rows(1)])
    job = write_job(
        folder,
        eval={"generation": {"max_new_tokens": 4}, "sets": {"chat": "chat.jsonl"}},
        lora={"dropout": 0.1},
        train={"batch_size": 3, "epochs": 2, "clip": 0, "eval_every": None},
        sweep={"space": SPACE, "search": "grid", "trials": 3},
        compute={"cpus_per_worker": 1, "groups": 1},
        tracking={"tags": {"team": "support"}},
    )
    first = orc.run(job)
    written = {file: file.stat().st_mtime_ns for file in Path(first.path, "trials").rglob("*")}
    spec = orc.load_spec(job, {"sweep.trials": 6, "compute.groups": 2})
    return spec, orc.run(spec), first, written


def test_trials_end_as_their_rates_deserve_and_the_best_wins(swept):
    _, run, first, _ = swept
    assert [trial.status for trial in first.trials] == ["finished", "diverged", "stopped"]
    assert [trial.status for trial in run.trials[4:]] == ["diverged", "stopped"]
    assert run.trials[5].steps == 2  # ASHA knew the first start's results
    assert run.status == "finished" and run.best.params["train.lr"] == 1e-2
    assert run.best.eval_loss == min(trial.eval_loss for trial in run.trials if trial.eval_loss)
    assert len(run.samples) == 3
    assert eventually(everything_is_free)


def test_jobs_that_start_their_sweeps_at_once_do_not_collide_in_tunes_registry(cluster):
    with ThreadPoolExecutor(8) as threads:
        (name,) = set(threads.map(lambda _: registered_trainable(), range(200)))
    assert issubclass(get_trainable_cls(name), tune.Trainable)


def test_extending_runs_only_the_new_trials(swept):
    _, run, first, written = swept
    assert (run.path, len(run.trials)) == (first.path, 6)
    assert [replace(trial, gap=None) for trial in run.trials[:3]] == first.trials
    assert {file: file.stat().st_mtime_ns for file in written} == written


def test_a_trial_inside_the_sweep_equals_its_spec_run_alone(swept, tmp_path):
    spec, run, _, _ = swept
    for trial in (run.trials[2], run.trials[3]):
        history, weights = alone(spec, trial.params, tmp_path / trial.id, until=trial.steps)
        assert eval_sets.without_sets(metrics(run, trial)) == without_times(history)
        assert local.identical(local.tensors(trial.path), weights)


def test_plain_peft_in_a_fresh_process_gets_the_reported_loss(swept, tmp_path):
    run = swept[1]
    loss = fresh_process_loss(Path(run.path, "adapter"), local.EVAL_ROWS, tmp_path)
    assert loss == pytest.approx(run.best.eval_loss, rel=1e-5)
    assert loss < 0.99 * run.base.eval_loss


def test_a_set_is_scored_before_during_and_after_training_and_reaches_mlflow(swept):
    spec, run, _, _ = swept
    rows = [*eval_sets.ROWS, *tiny.rows(1)]
    for scores, weights in ((run.base, spec.model.name), (run.best, run.best.path)):
        assert scores.metrics["eval_chat_loss"] == pytest.approx(plain.saved_loss(weights, rows), rel=1e-5)
    assert (run.sets["chat"].rows, run.sets["chat"].overlap) == (len(rows), 1)
    client = MlflowClient(f"sqlite:///{spec.output}/mlflow.db")
    logged = client.get_metric_history(run.best.mlflow_run_id, "eval_chat_loss")
    assert sorted(point.step for point in logged) == [2, 4, 6, 8]
    assert {"base_eval_chat_loss", "best_eval_chat_loss"} <= {*client.get_run(run.mlflow_run_id).data.metrics}


def test_the_run_folder_is_as_documented(swept):
    spec, run, _, _ = swept
    result = json.loads(Path(run.path, "result.json").read_text())
    assert result == run.to_dict() and result["format"] == 2
    assert orc.load_spec(Path(run.path, "spec.yaml")) == spec
    saved = {file.name for file in Path(run.path, "adapter").iterdir()}
    assert saved >= {"adapter_config.json", "tokenizer.json", "chat_template.jinja", "README.md"}
    steps = metrics(run, run.trials[0])
    assert [record["step"] for record in steps] == list(range(1, 9))
    assert list(steps[1]) == ["step", "loss", "lr", "grad_norm", "tokens", "seconds", *SCORES]
    assert "eval_loss" not in steps[0]


def test_mlflow_has_each_trial_and_each_step_once(swept):
    spec, run, _, _ = swept
    assert_mirrored(run, uri := f"sqlite:///{spec.output}/mlflow.db")
    assert MlflowClient(uri).get_run(run.best.mlflow_run_id).data.tags["team"] == "support"


@pytest.fixture
def copy(swept, tmp_path):
    """The finished run's spec, with the run moved to a new output folder that has no MLflow store."""
    shutil.copytree(swept[1].path, tmp_path / "runs/job")
    return orc.load_spec(swept[0], {"output": tmp_path / "runs"})


def test_a_tracking_outage_is_one_warning_and_mlflow_is_rebuilt_from_the_folder(copy, swept, capsys):
    offline = orc.run(orc.load_spec(copy, {"tracking.uri": f"http://127.0.0.1:{free_port()}"}))
    assert (offline.status, offline.best.eval_loss) == ("finished", swept[1].best.eval_loss)
    assert capsys.readouterr().err.count("MLflow is not being updated") == 1
    assert_mirrored(orc.run(copy), f"sqlite:///{copy.output}/mlflow.db")


def test_a_finished_run_prints_its_result_and_starts_nothing(swept, command):
    run = swept[1]
    again = command("run", Path(run.path, "spec.yaml"), "--json").finish()
    assert json.loads(again.stdout) == run.to_dict()
    assert "already finished" in again.stderr and "Starting" not in again.stderr


def test_status_shows_a_moved_run(copy, swept, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_OUTPUT", copy.output)
    best = swept[1].best
    assert orc.open_run("job").best.path == f"{copy.output}/job/trials/{best.id}/adapter"
    assert f"{best.eval_loss:.4f}" in CliRunner().invoke(app, ["status"]).stdout
    board = CliRunner().invoke(app, ["status", "job"]).stdout
    assert [line for line in board.splitlines() if line.startswith("t0")][0].startswith(best.id)  # noqa: RUF015
    assert f"{copy.output}/job/adapter" in board
    missing = CliRunner().invoke(app, ["status", "jobb"])
    assert missing.exit_code == 2 and "Did you mean job?" in missing.stderr


def test_the_dashboard_serves_the_runs_on_loopback_and_leaves_nothing_behind(swept, command):
    run, port = swept[1], free_port()
    dashboard = command("dashboard", run.path, "--port", port)
    dashboard.until(lambda: f"http://127.0.0.1:{port}" in dashboard.stdout)
    with urllib.request.urlopen(
        f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={run.mlflow_run_id}"
    ) as page:
        assert json.load(page)["run"]["info"]["run_name"] == "job"
    family = dashboard.family()
    assert {is_loopback(found.laddr) for found in sockets(family)} == {True}
    dashboard.process.send_signal(signal.SIGINT)
    dashboard.finish(130)
    assert eventually(lambda: not any(map(is_alive, family)))
