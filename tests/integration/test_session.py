"""Many runs on the warm groups of one session: fan-out, failures, time budgets, metrics and tracking."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas
import pytest
import ray
from mlflow import MlflowClient
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.dataprep.in_memory import save_rows
from orchestrator.run_folder.lock import is_locked
from orchestrator.sweep.tuner import run_sweep
from tests.integration.replay import alone, assert_mirrored, metrics
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.commands import eventually, everything_is_free, meanwhile, train_workers
from tests.support.hub import WRITER
from tests.support.paced import Paced
from tests.support.receiver import Receiver
from tests.support.servers import Mlflow
from tests.support.tune_objects import Events, Listed, StopsSlowRates
from workers.contract.checkpoint import Checkpoints
from workers.storage import Folder, files_under

pytestmark = pytest.mark.slow

ENDLESS = {"train.max_steps": 10**6, "train.checkpoint_every": 5}


@pytest.fixture(scope="module")
def session(cluster):
    with orc.session() as session:
        yield session
    assert ray.is_initialized()  # the connection was not the session's to close
    assert eventually(everything_is_free)


@pytest.fixture(scope="module")
def base(write_job, tmp_path_factory):
    return write_job(
        tmp_path_factory.mktemp("session"),
        train={"batch_size": 3, "lr": 1e-2, "epochs": 1},
        compute={"cpus_per_worker": 1},
    )


@pytest.fixture
def spec(base, request):
    """Each test has a run of its own, in one output folder, so that all share the shards."""
    return lambda overrides=None: orc.load_spec(base, {"name": request.node.name[5:60]} | (overrides or {}))


def folder_of(spec):
    return Path(spec.output, spec.name)


def test_several_jobs_share_the_groups_and_one_failure_stops_no_other(session, base, tiny, tmp_path):
    broken = tiny_data.break_training(tiny(), tmp_path / "broken")
    jobs = {
        "a": {"model": {"name": broken, "trust_remote_code": True}},
        "b": {"sweep": {"search": "tpe", "trials": 4}},
        "c": {"lora": {"r": 2}},
        "d": {"model": {"name": tiny("qwen3")}},
    }
    for name, own in jobs.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"extends": str(base), "output": "runs"} | own))

    done = CliRunner().invoke(app, ["run", str(tmp_path), "--json"])
    results = json.loads(done.stdout)
    assert (done.exit_code, [result["status"] for result in results]) == (1, ["failed"] + ["finished"] * 3)
    assert "a: Trial t001 failed: ZeroDivisionError: the model's own fault" in done.stderr
    assert "Traceback" not in done.stderr
    output = tmp_path / "runs"
    assert eventually(lambda: "broken.py" in (output / "ray.log").read_text(), seconds=5)
    failed = orc.open_run(output / "a")
    assert (failed.status, failed.best, failed.trials[0].status) == ("failed", None, "failed")

    assert len(train_workers()) == 2 and len(list(output.glob(".shards/*"))) == 1
    for name in "bcd":
        run = orc.open_run(output / name)
        spec = orc.load_spec(tmp_path / f"{name}.json")
        _, weights = alone(spec, run.best.params, tmp_path / "alone" / name, run.best.steps)
        assert local.identical(local.tensors(run.best.path), weights)
        assert_mirrored(run, f"sqlite:///{output}/mlflow.db")


def test_the_next_run_finds_the_workers_warm(session, spec):
    first = session.run(spec())
    workers = train_workers()
    second = orc.run(spec({"train.lr": 1e-3}))  # shares the open session's workers
    assert train_workers() == workers != set()
    assert Path(second.path).name == f"{first.name}-2"
    assert list(orc.compare([first, second])["train.lr"]) == [1e-2, 1e-3]


def test_tunes_objects_and_a_local_function_run_a_sweep_that_survives_a_failing_callback(
    session, spec, capfd
):
    def length(completions):
        return [len(text) + offset for text in completions]

    class Fails(Events):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            assert trial.trial_id == "t001", "full"

    def run(callback):
        objects = {
            "search_alg": Listed({"train.lr": 1e-4}, {"train.lr": 1e-2}),
            "scheduler": StopsSlowRates(),
        }
        return session.run(spec({"eval.metrics": [length]}), **objects, callbacks=[callback])

    offset = 1000
    with pytest.raises(orc.RunError, match=r"Fails\.on_trial_result failed \(AssertionError: full"):
        run(Fails())
    stored = folder_of(spec()) / "spec.yaml"
    assert (
        "To resume: call orchestrator.run" in CliRunner().invoke(app, ["status", str(stored.parent)]).stdout
    )
    with pytest.raises(orc.InputError, match=r"only Python can give.*search_alg=Listed"):
        session.run(stored)
    done = run(events := Events())
    assert [(trial.status, trial.steps) for trial in done.trials] == [("stopped", 1), ("finished", 4)]
    assert events.events == ["start t002", "complete t002", "end of 2"]
    assert [result["step"] for result in events.results] == [2, 3, 4]
    assert events.results[-1]["length"] == metrics(done, done.trials[1])[-1]["length"] > offset
    assert "t002 is at step 4" in capfd.readouterr().err
    assert run(events := Events()) == done == session.run(stored) and not events.events
    assert orc.evaluate(done).scores["length"].tuned.value == done.best.metrics["length"]


def test_a_webhook_is_told_the_winner_and_its_failure_changes_nothing(session, spec, monkeypatch, capsys):
    with Receiver() as receiver:
        receiver.statuses["/planted"] = [410]
        monkeypatch.setenv("CHAT", f"{receiver.url}/planted")
        run = session.run(spec({"hooks": [{"type": "webhook", "url_env": "CHAT"}]}))
    (call,) = receiver.calls
    assert (call.body["status"], call.body["best"]) == ("finished", run.to_dict()["best"])
    assert (
        call.body["text"] == f"{run.name} finished: eval loss {run.best.eval_loss:.4f}. It is in {run.path}."
    )
    assert "The webhook hook failed: the server answered 410." in capsys.readouterr().err
    assert not [file for file in files_under(Path(run.path).parent) if b"/planted" in file.read_bytes()]


def test_a_trial_that_runs_out_of_memory_is_marked_and_the_sweep_goes_on(session, spec):
    grid = {"sweep.search": "grid", "sweep.space.lora.r": [2**50, 2], "compute.groups": 1}
    run = session.run(spec(grid))
    assert [trial.status for trial in run.trials] == ["failed", "finished"] and run.status == "finished"
    assert run.trials[0].error.startswith("Out of memory")

    journal = Path(run.path, "journal")
    session.run(spec(grid | {"sweep.space.lora.r": [2**50, 2, 3]}))
    assert not any("reopened" in event.read_text() for event in journal.iterdir())
    session.run(spec(grid | {"compute.micro_batch_tokens": 64}))  # which might have helped
    assert any("reopened" in event.read_text() for event in journal.iterdir())

    with pytest.raises(orc.RunError, match=r"No trial ended well.*Out of memory"):
        session.run(spec(grid | {"name": "all-too-large", "sweep.space.lora.r": [2**50, 2**51]}))


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if sys.platform != "linux" or subprocess.call(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk]):
        pytest.skip("this user cannot mount a disk")
    yield disk
    subprocess.check_call(["umount", "--lazy", disk])


# The driver's small files find no room either, or only the worker's checkpoint finds none.
@pytest.mark.parametrize("free", [0, 400_000])
def test_a_full_disk_ends_the_run_and_costs_no_trial(session, spec, small_disk, tmp_path, free):
    settings = {"name": "job", "output": small_disk, "lora.r": 64, "train.max_steps": 60}
    job = spec(settings | {"train.checkpoint_every": 4, "train.select": "last"})
    checkpoints, ballast = Checkpoints(Folder(f"{small_disk}/job/trials/t001")), small_disk / "ballast"

    def fill():
        """And keeps it full, since old checkpoints are deleted."""
        with ballast.open("wb", buffering=0) as file:
            while is_locked(Folder(f"{small_disk}/job")):
                with suppress(OSError):
                    file.write(bytes(max(0, shutil.disk_usage(small_disk).free - free)))
                time.sleep(0.01)

    with meanwhile(checkpoints.steps, fill), pytest.raises(orc.RunError, match="A disk is full"):
        session.run(job)
    assert [trial.status for trial in orc.open_run(folder_of(job)).trials] == ["running"]
    assert checkpoints.newest(60, pytest.fail)
    ballast.unlink()
    run = session.run(job)
    assert local.identical(local.tensors(run.best.path), alone(job, {}, tmp_path / "alone", 60)[1])


@pytest.mark.acceptance
def test_shards_that_cannot_be_read_blame_no_trial(session, spec, tmp_path, monkeypatch, capsys):
    sweep = {"search": "grid", "scheduler": "none", "space": {"lora.r": [2, 3]}}
    job = spec({"sweep": sweep, "compute.groups": 1, "compute.max_failures": 1})

    def without_shards(sweep):
        shards.rename(tmp_path / "away")
        run_sweep(sweep)

    first = session.run(orc.load_spec(job, {"sweep.trials": 1}))
    shards = Path(job.output, ".shards", first.data.fingerprint, "train")
    with monkeypatch.context() as patch, pytest.raises(orc.RunError, match="No trial has failed"):
        patch.setattr("orchestrator.driver.job_runner.run_sweep", without_shards)
        session.run(job)
    assert "cannot be read or written" in capsys.readouterr().err  # at the retry
    assert [trial.status for trial in orc.open_run(first.path).trials] == ["finished", "running"]
    (tmp_path / "away").rename(shards)
    assert [trial.status for trial in session.run(job).trials] == ["finished"] * 2


@pytest.mark.acceptance
def test_six_finished_trials_leave_their_weights_and_mlflows_copies_and_no_optimizer(session, spec, tmp_path):
    sweep = {"search": "grid", "scheduler": "none", "space": {"train.lr": [n / 500 for n in range(1, 7)]}}
    run = session.run(spec({"output": tmp_path, "sweep": sweep, "tracking.register": "six"}))
    assert [trial.status for trial in run.trials] == ["finished"] * 6 and run.registered_model
    adapter = Path(run.path, "adapter/adapter_model.safetensors")
    adapters = sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) / adapter.stat().st_size
    assert 7 <= adapters <= 14

    continued = session.run(spec({"name": "on", "model.adapter": adapter.parent, "train.max_steps": 1}))
    assert continued.base.eval_loss == pytest.approx(run.base.eval_loss, rel=1e-5)
    assert continued.start.eval_loss == pytest.approx(run.best.eval_loss, rel=1e-5)


def test_a_time_budget_ends_with_the_best_so_far_and_more_time_goes_on(session, spec, tmp_path):
    budget = ENDLESS | {"sweep.search": "tpe", "sweep.max_time": "1s", "compute.groups": 1}
    run = session.run(spec(budget))
    assert (run.status, run.out_of_time, [t.status for t in run.trials]) == ("finished", True, ["stopped"])
    assert run.best.eval_loss == metrics(run, run.best)[-1]["eval_loss"]
    assert session.run(spec(budget)) == run

    used = json.loads(Path(run.path, "clock.json").read_text())["seconds"]
    longer = session.run(spec(budget | {"sweep.max_time": f"{used + 1:.1f}s"}))
    assert (longer.path, len(longer.trials)) == (run.path, 1) and longer.best.steps > run.best.steps
    assert_mirrored(longer, f"sqlite:///{Path(run.path).parent}/mlflow.db")


def test_the_users_metric_picks_the_winner_which_is_registered_and_answers(session, spec, tmp_path):
    (tmp_path / "scores.py").write_text("def size(prompts, completions):\n    return map(len, completions)\n")
    settings = {"eval.metrics": [{"function": f"{tmp_path}/scores.py:size"}, "exact_match"]}
    settings |= {
        "sweep": {"metric": "size", "mode": "max", "space": {"train.lr": [1e-6, 3e-2]}, "scheduler": "none"}
    }
    job = spec(settings | {"tracking.register": "tiny", "tracking.alias": "champion"})
    run = session.run(job)
    other = run.ranked()[1]
    assert run.best.metrics["size"] > other.metrics["size"]
    rows = pandas.read_parquet(Path(run.best.path).with_name("eval.parquet"))
    assert rows["answer"].map(len).mean() == pytest.approx(run.best.metrics["size"])
    assert other.gap.mean == pytest.approx(other.metrics["size"] - run.best.metrics["size"])

    prompts, answers = list(rows["prompt"]), list(rows["answer"])
    assert run.generate(prompts) == answers
    assert run.generate([{"role": "user", "content": prompts[0]}]) == run.generate(prompts[0]) == answers[0]
    assert run.registered_model == session.run(job).registered_model == "models:/tiny/1"
    newer = session.run(orc.load_spec(job, {"name": "newer", "sweep.space": {"train.lr": [other.lr]}}))
    assert (newer.registered_model, session.run(job).registered_model) == ("models:/tiny/2", "models:/tiny/1")
    client = MlflowClient(*[f"sqlite:///{job.output}/mlflow.db"] * 2)
    assert client.get_model_version_by_alias("tiny", "champion").run_id == run.best.mlflow_run_id
    assert "did not get the alias champion: it is worse than" in newer.findings[-1]
    script = (
        "import json, sys; sys.modules.update(orchestrator=None, workers=None); import mlflow, pandas;"
        "model, prompts = mlflow.pyfunc.load_model('models:/tiny/1'), sys.argv[1:];"
        "inputs = [prompts, pandas.DataFrame({'prompt': prompts}), prompts[0]];"
        "short = model.predict(prompts, {'max_new_tokens': 1});"
        "print(json.dumps([*map(model.predict, inputs), short]))"
    )
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{job.output}/mlflow.db"}
    printed = subprocess.check_output([sys.executable, "-c", script, *prompts], cwd=tmp_path, env=environment)
    assert json.loads(printed) == [answers, answers, answers[:1], run.generate(prompts, max_new_tokens=1)]


def test_cancel_from_another_terminal_checkpoints_and_exits_130(session, spec, command):
    job = spec(ENDLESS)
    folder, said = folder_of(job), []
    (folder.parent / "endless.json").write_text(job.model_dump_json())
    with meanwhile(
        (folder / "trials").exists, lambda: said.append(command("cancel", folder).finish().stdout)
    ):
        stopped = CliRunner().invoke(app, ["run", str(folder.parent / "endless.json")])
    assert stopped.exit_code == 130 and "was cancelled" in stopped.stderr
    assert said == [f"{folder} has stopped.\n"] and not orc.cancel(folder)
    run = orc.open_run(folder)
    losses = MlflowClient(f"sqlite:///{job.output}/mlflow.db").get_metric_history(
        run.trials[0].mlflow_run_id, "loss"
    )
    assert (
        run.status == "interrupted" and (folder / f"trials/t001/checkpoints/step-{len(losses):06d}").exists()
    )


def test_a_cancelled_job_is_given_up_while_the_others_go_on(session, spec):
    jobs, seen = [spec(ENDLESS | {"name": name}) for name in ("first", "second")], []
    folders = [folder_of(job) for job in jobs]

    def cancel_in_turn():
        for folder in folders:
            seen.append((orc.cancel(folder), [orc.open_run(other).status for other in folders]))

    with meanwhile(lambda: all((folder / "trials").exists() for folder in folders), cancel_in_turn):
        endings = session.run_all(jobs)
    assert seen == [(True, ["interrupted", "running"]), (True, ["interrupted", "interrupted"])]
    assert all("was cancelled" in str(ending) for ending in endings)


def test_running_a_finished_job_again_says_what_holds_it_back(session, spec, capsys):
    job = spec({"sweep": {"trials": 1}})
    run, client = session.run(job), MlflowClient(f"sqlite:///{job.output}/mlflow.db")
    client.delete_experiment(client.get_experiment_by_name(job.name).experiment_id)
    assert session.run(orc.load_spec(job, {"sweep.space.lora.r": [2, 3]})).trials == run.trials
    said = capsys.readouterr().err
    assert (
        "set sweep.trials above 1" in said and "was deleted: restore it, or set tracking.experiment" in said
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Mlflow(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.mark.parametrize("fault", [pytest.param("hangs", marks=pytest.mark.acceptance), "dies"])
def test_training_goes_on_without_its_mlflow_server_which_status_catches_up(
    session, spec, server, tiny, tmp_path, capsys, monkeypatch, fault
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "8")
    paced = Paced(tiny(), tmp_path)
    settings = {"name": fault, "model": paced.model, "train.max_steps": 120}
    settings |= {"tracking.uri": server.uri, "tracking.register": fault}
    job = spec(settings | {"tracking.tags.note": "x" * 10_000, "lora.targets": ["q_proj"] * 1000})
    assert len(str(job.lora.targets)) == 10_000
    client = MlflowClient(server.uri, server.uri)

    def has_steps():
        experiment = client.get_experiment_by_name(fault)
        return experiment and any(
            found.data.metrics.get("loss") for found in client.search_runs(experiment.experiment_id)
        )

    def fail():
        server.kill() if fault == "dies" else server.send(signal.SIGSTOP)
        paced.release()

    with meanwhile(has_steps, fail):
        run = session.run(job)
    assert (run.status, run.best.steps, run.registered_model) == ("finished", 120, None)
    assert capsys.readouterr().err.count("MLflow is not being updated") == 1

    server.start() if fault == "dies" else server.send(signal.SIGCONT)
    server.ready()
    assert client.get_run(run.mlflow_run_id).info.status == "RUNNING"
    assert f"Registered as models:/{fault}/1" in CliRunner().invoke(app, ["status", run.path]).stdout
    assert_mirrored(orc.open_run(run.path), server.uri)
    assert "MLflow" not in CliRunner().invoke(app, ["status", run.path]).stderr


@pytest.mark.acceptance
def test_a_ray_dataset_is_read_in_order(session, spec):
    rows = tiny_data.rows(40)

    def early_rows_last(batch):
        time.sleep(0.5 * (batch["prompt"][0] == rows[0]["prompt"]))
        return batch

    dataset = ray.data.from_items(rows, override_num_blocks=4).map_batches(early_rows_last, batch_size=None)
    run = session.run(spec({"train.max_steps": 1}), data=dataset)
    assert orc.load_spec(Path(run.path, "spec.yaml")).data.train == save_rows(rows, spec().output)


def test_a_run_uploads_metrics_as_it_trains_and_is_pushed_at_its_end(session, spec, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITER)
    run = session.run(spec({"hub": {"repo": "me/tuned", "metrics": True, "merge": True}}))
    assert hub.messages == ["Upload metrics", f"Upload {run.name}"]
    pushed = hub.files("me/tuned")
    assert "model.safetensors" in pushed
    assert pushed["metrics/t001.jsonl"] == Path(run.path, "trials/t001/metrics.jsonl").read_bytes()
    assert not any(WRITER.encode() in file.read_bytes() for file in files_under(Path(run.path)))


def test_eval_finds_the_held_out_rows_in_the_shards_or_in_the_file(session, spec, tmp_path):
    keys = {"output": tmp_path, "data.eval": None, "data.eval_fraction": 0.4, "data.max_eval_rows": 3}
    run = session.run(spec(keys))
    from_shards = orc.evaluate(run)
    assert from_shards.scores["eval_loss"].tuned.value == pytest.approx(run.best.eval_loss, rel=1e-5)
    shutil.rmtree(tmp_path / ".shards")
    assert orc.evaluate(run) == from_shards
