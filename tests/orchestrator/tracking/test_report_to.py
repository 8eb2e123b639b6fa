"""TensorBoard and offline W&B, read back by their own readers."""

import math
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import orchestrator as orc
from orchestrator.driver.maintenance import caught_up
from orchestrator.run_folder.folder import read_spec
from orchestrator.run_folder.result import Scores
from orchestrator.tracking import Tracker, reporter
from orchestrator.tracking.reporter import reporters
from orchestrator.tracking.tensorboard_writer import TensorBoardWriter
from orchestrator.tracking.wandb_writer import WandbWriter
from tests.support.commands import eventually, is_alive
from tests.support.trackers import tensorboard_scalars, wandb_files, wandb_runs
from workers.errors import InputError
from workers.storage import Folder

pytestmark = pytest.mark.slow

RECORDS = [{"step": step, "loss": 8.0 - step, "lr": 0.5} for step in range(1, 7)]
RECORDS[2] |= {"eval_loss": 4.0}
RECORDS[5] |= {"eval_loss": 2.0}
LOSSES = [(record["step"], record["loss"]) for record in RECORDS]
EVAL_LOSSES = [(0, 9.0), (3, 4.0), (6, 2.0)]


@pytest.fixture(autouse=True)
def own_wandb_folders(monkeypatch, tmp_path):
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))


@pytest.fixture
def spec(trained):
    return read_spec(Folder(trained.path))


@pytest.fixture
def at(trained):
    """at(steps, status) is a run of one trial, whose journal has so many steps."""

    def at(steps, status="running"):
        trial = replace(trained.best, steps=steps, status="finished" if status == "finished" else "running")
        return replace(trained, status=status, base=Scores(9.0), trials=[trial], best=trial)

    return at


def write(writer, run, records):
    return writer.write(run, run.trials[0], records)


def resume(writer, at):
    """After a kill at step 3, from a checkpoint at step 4 that the journal does not know of."""
    write(writer, at(0), RECORDS[4:])
    write(writer, at(6, "finished"), RECORDS)
    writer.close()


def unevaluated(records):
    return [{name: value for name, value in record.items() if name != "eval_loss"} for record in records]


def report(folder, spec, name, run, must_stop=lambda: False):
    notes = []
    (one,) = reporters(
        Folder(str(folder)), spec.with_params({"tracking.report_to": name}), "id", notes.append
    )
    one.sync_soon(run, {trial.id: RECORDS for trial in run.trials})
    one.wait(must_stop)
    one.close()
    return notes


def wandb_processes():
    family = psutil.Process().children(recursive=True)
    return [p for p in family if is_alive(p) and any("wandb" in word for word in p.cmdline()[:3])]


def test_tensorboard_has_each_step_once_after_a_kill_that_tore_its_file(spec, at, tmp_path):
    folder, events = Folder(str(tmp_path)), tmp_path / "tensorboard/t001"
    write(TensorBoardWriter(folder, spec, "id"), at(0), unevaluated(RECORDS[:3]))
    assert tensorboard_scalars(events)["train/loss"] == LOSSES[:2]  # since step 3 may yet be evaluated
    (file,) = events.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    assert tensorboard_scalars(events)["train/loss"] == LOSSES[:1]

    for _ in range(2):
        resume(TensorBoardWriter(folder, spec, "id"), at)
    rates = [(step, 0.5) for step in range(1, 7)]
    expected = {"train/loss": LOSSES, "train/learning_rate": rates, "eval/loss": EVAL_LOSSES}
    assert tensorboard_scalars(events) == expected
    assert len(list(events.iterdir())) == 2


def test_tensorboard_has_the_searched_settings_and_a_diverged_step(spec, at, tmp_path):
    run = at(1, "finished")
    trial = replace(run.best, params={"lora.r": 8, "lora.targets": ["q_proj"]}, lr=0.25)
    record = {"step": 1, "loss": None, "train_reward": 0.5}
    TensorBoardWriter(Folder(str(tmp_path)), spec, "id").write(run, trial, [record])
    scalars = tensorboard_scalars(events := tmp_path / "tensorboard/t001")
    assert math.isnan(scalars["train/loss"][0][1]) and scalars["train/reward"] == [(1, 0.5)]
    content = EventAccumulator(str(events)).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert dict(start.hparams.items()).keys() == {"train.lr", "lora.r", "lora.targets"}
    assert (start.hparams["train.lr"].number_value, start.hparams["lora.r"].number_value) == (0.25, 8)


@pytest.mark.acceptance
def test_tensorboard_in_s3_is_continued_from_the_bucket(spec, at, bucket):
    folder = Folder(f"{bucket}/job")
    first = TensorBoardWriter(folder, spec, "id")
    for steps in (2, 3):
        write(first, at(0), unevaluated(RECORDS[:steps]))
    resume(TensorBoardWriter(folder, spec, "id"), at)
    with (folder / "tensorboard/t001").fetched() as events:
        assert tensorboard_scalars(events)["train/loss"] == LOSSES


def test_a_finished_run_is_caught_up_in_both_and_stays_the_same_run(finished, output, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789" * 4)
    monkeypatch.setenv("WANDB_RUN_ID", "the-callers")
    tracking = {"report_to": ["tensorboard", "wandb"], "wandb_project": "p", "tags": {"team": "support"}}
    run = orc.run(finished("job", {"tracking": tracking}), progress=False)
    assert run.path == str(output / "job")

    ((name, logged),) = wandb_runs(run.path).items()
    assert (name, logged.info["project"], logged.info["display_name"]) == ("job-t001", "p", "job/t001")
    config = logged.info["config"]["update"]
    assert (config["train.lr"], config["tracking.tags.team"]) == (0.02, "support")
    assert logged.summary["kept/loss"] == run.best.eval_loss
    assert logged.scalars("eval/loss")[0] == (0, run.base.eval_loss)
    assert [step for step, _ in logged.scalars("train/loss")] == list(range(1, 9))
    scalars = tensorboard_scalars(f"{run.path}/tensorboard/t001")
    assert dict(scalars["train/loss"]) == pytest.approx(dict(logged.scalars("train/loss")))

    # Nothing about the machine, its code or its output, and no row or secret.
    kinds = {record["type"] for record in logged.records}
    assert kinds <= {"header", "run", "telemetry", "metric", "summary", "history", "exit"}
    assert not logged.info.keys() & {"host", "git"}
    assert not [file for file in output.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]
    assert eventually(lambda: not wandb_processes())


@pytest.mark.acceptance
@pytest.mark.parametrize("end", ["interrupted", "driver killed", "all killed"])
def test_wandb_has_each_step_once_however_the_first_start_ended(spec, at, tmp_path, end):
    first = WandbWriter(folder := Folder(str(tmp_path)), spec, "id")
    write(first, at(0, "interrupted" if end == "interrupted" else "running"), unevaluated(RECORDS[:3]))
    family = wandb_processes()
    if end == "driver killed":
        first._process.stdin.close()
    elif end == "all killed":
        for process in family:
            process.kill()
    else:
        first.close()
    assert eventually(lambda: not any(map(is_alive, family)))

    resume(WandbWriter(folder, spec, "id"), at)
    (logged,) = wandb_runs(tmp_path).values()
    assert (logged.scalars("train/loss"), logged.scalars("eval/loss")) == (LOSSES, EVAL_LOSSES)
    assert logged.info["resume"] and logged.summary["status"] == "finished"
    assert len(wandb_files(tmp_path)) == 2


@pytest.mark.acceptance
def test_wandb_groups_a_sweep_tags_its_winner_and_sends_again_only_to_another_project(spec, at, tmp_path):
    run = at(6, "finished")
    trials = [run.best, replace(run.best, id="t002"), replace(run.best, id="t003", status="diverged")]
    run = replace(run, trials=trials)
    (note,) = report(tmp_path, spec, "wandb", run)
    assert f"wandb sync {tmp_path}/wandb/offline-run-*" in note
    logged = wandb_runs(tmp_path)
    assert {(one.info["run_group"], one.info["project"]) for one in logged.values()} == {("job-id", "job")}
    assert [one.info.get("tags") for one in logged.values()] == [["winner"], None, None]
    assert [one.all("exit")[-1].get("exit_code") for one in logged.values()] == [0, 0, 1]

    report(tmp_path, spec, "wandb", run)
    assert len(wandb_files(tmp_path)) == 3
    report(tmp_path, spec.with_params({"tracking.wandb_project": "other"}), "wandb", at(6, "finished"))
    assert wandb_runs(tmp_path)["id-t001"].scalars("train/loss") == LOSSES * 2


@pytest.mark.acceptance
def test_the_callers_own_wandb_run_is_left_alone(finished, tmp_path):
    (tmp_path / "job.json").write_text(finished("job", {"tracking.report_to": "wandb"}).model_dump_json())
    program = """
import orchestrator, wandb
settings = wandb.Settings(x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True)
mine = wandb.init(id="mine", settings=settings)
orchestrator.run("job.json")
assert wandb.run is mine
wandb.log({"train/global_step": 1, "train/loss": 5})
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert wandb_runs(tmp_path)["mine"].scalars("train/loss") == [(1, 5)]
    assert list(wandb_runs(tmp_path / "my runs/job")) == ["job-t001"]


@pytest.mark.parametrize("name", ["tensorboard", pytest.param("wandb", marks=pytest.mark.acceptance)])
def test_a_tracker_that_fails_says_so_once_and_catches_up(spec, at, tmp_path, monkeypatch, caplog, name):
    monkeypatch.setattr(reporter, "_RETRY_SECONDS", 0.01)
    (obstacle := tmp_path / name).touch()
    notes, spec = [], spec.with_params({"tracking.report_to": name})
    (one,) = reporters(Folder(str(tmp_path)), spec, "id", notes.append)
    one.sync_soon(at(3), {"t001": RECORDS[:3]})
    assert eventually(lambda: caplog.text.count(" failed\n") > 1)
    assert len(notes) == 1 and "is not being updated" in notes[0] and "Not a directory" in notes[0]
    obstacle.unlink()
    assert eventually(lambda: len(notes) == 2)
    one.sync_soon(at(6, "finished"), {"t001": RECORDS})
    one.wait(lambda: False)
    assert notes[-1].endswith("has caught up.")


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("limit", "cause"), [("_SILENCE_SECONDS", "no answer"), ("_STOPPING_SECONDS", "the run was stopped")]
)
def test_a_frozen_wandb_holds_back_neither_steps_nor_the_end(spec, at, tmp_path, monkeypatch, limit, cause):
    notes, spec = [], spec.with_params({"tracking.report_to": "wandb"})
    monkeypatch.setattr(reporter, "_SILENCE_SECONDS", math.inf)
    (one,) = reporters(Folder(str(tmp_path)), spec, "id", notes.append)
    one.sync_soon(at(3), {"t001": RECORDS[:3]})
    assert eventually(lambda: notes)
    family = wandb_processes()
    family[0].send_signal(signal.SIGSTOP)
    monkeypatch.setattr(reporter, limit, 0.1)
    one.sync_soon(at(4), {"t001": RECORDS[:4]})
    one.sync_soon(at(6, "finished"), {"t001": RECORDS})
    one.wait(lambda: limit == "_STOPPING_SECONDS")
    one.close()
    assert len(notes) == 2 and cause in notes[1]
    assert eventually(lambda: not any(map(is_alive, family)))

    monkeypatch.setattr(reporter, "_SILENCE_SECONDS", math.inf)
    report(tmp_path, spec, "wandb", at(6, "finished"))
    assert wandb_runs(tmp_path)["id-t001"].scalars("train/loss") == LOSSES


def test_status_catches_up_only_mlflow(finished, output):
    spec = finished("job", {"tracking.report_to": "tensorboard"})
    run = orc.run(spec, progress=False)
    (events := Folder(f"{run.path}/tensorboard")).delete()
    Tracker(Folder(run.path), spec, "job", None, print)._mark_behind()
    caught_up(run.path)
    assert not events.names()
    orc.run(spec, progress=False)
    assert events.names() == ["t001"]


def test_a_missing_package_is_refused_though_a_folder_of_logs_has_its_name(finished, tmp_path, monkeypatch):
    file = Path(finished("job", {"tracking.report_to": "wandb"}).output, "job/spec.yaml")
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=r"needs wandb\. Run: pip install 'lora-orchestrator\[wandb\]'"):
        orc.load_spec(file, {"tracking.report_to": "wandb"})


@pytest.mark.parametrize(
    ("tracking", "message"),
    [
        ({"wandb_entity": "team"}, "Add wandb to tracking.report_to"),
        ({"report_to": "wandb", "wandb_project": "team/project"}, "a name that W&B refuses"),
        ({"report_to": ["comet_ml"]}, "tensorboard"),
    ],
)
def test_what_no_tracker_would_take_is_refused(finished, tracking, message):
    with pytest.raises(InputError, match=message):
        finished("job", {"tracking": tracking})
