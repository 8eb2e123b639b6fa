"""A sweep on two ZeRO-3 workers, through Ray."""

import sys
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.run_folder.live_metrics import read_live
from tests.integration.replay import alone, assert_mirrored, metrics
from tests.support import local
from tests.support.commands import meanwhile
from tests.support.paced import Paced
from tests.support.processes import fresh_process_loss
from workers.storage import Folder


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


def test_two_trials_on_two_workers_are_two_mlflow_runs_across_a_restart(zero3, tiny, tmp_path):
    session, spec = zero3
    paced = Paced(tiny(), tmp_path)
    settings = {"name": "restarted", "model": paced.model, "train.max_steps": 16, "train.batch_size": 2}
    spec = orc.load_spec(spec, settings)
    folder = Path(spec.output, "restarted")
    with (
        meanwhile(lambda: read_live(Folder(str(folder)))[0].get("t002"), lambda: orc.cancel(folder)),
        pytest.raises(orc.RunError, match="was cancelled"),
    ):
        session.run(spec)
    assert [trial.status for trial in orc.open_run(folder).trials] == ["finished", "running"]
    paced.release()
    assert_mirrored(session.run(spec), f"sqlite:///{spec.output}/mlflow.db")
