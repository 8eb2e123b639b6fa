"""The default run and the default search, on real Ray Tune and MLflow."""

import math
from pathlib import Path

import pytest

import orchestrator as orc
from tests.integration.replay import assert_mirrored, metrics
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.paced import Paced
from workers.spec import flatten

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def session(cluster):
    with orc.session() as session:
        yield session


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    data = {"train": tiny_data.write_jsonl(folder / "rows.jsonl", tiny_data.rows(26))}
    tree = {"output": folder, "model": {"name": tiny()}, "data": data, "eval": {"samples": 0}}
    return tree | {"train": {"batch_size": 4}, "lora": {"dropout": 0.1}}


def adapter_bytes(run):
    return Path(run.path, "adapter/adapter_model.safetensors").read_bytes()


def assert_reproduced(session, run):
    spec = orc.load_spec(Path(run.path, "winner.yaml"))
    values = flatten(spec.model_dump(include={"data", "lora", "train"}))
    # The experts' rank follows from the model and lora.r alone.
    assert [key for key, value in values.items() if value == "auto"] == ["lora.experts"]
    again = session.run(spec)
    assert again.path != run.path and again.best.eval_loss == run.best.eval_loss
    assert adapter_bytes(again) == adapter_bytes(run)


def test_the_search_sets_trials_aside_decays_its_leader_and_is_extended(session, job):
    run = session.run(job | {"name": "swept", "sweep": {}})
    assert (run.data.train_rows, run.data.eval_rows) == (20, 6)
    assert len({trial.lr for trial in run.trials}) >= 3
    assert {trial.params["lora.r"] for trial in run.trials} == {16, 64}
    assert run.best.status == "finished" and metrics(run, run.best)[-1]["lr"] < run.best.lr / 5
    assert "set aside" in repr(run) and f"learning rate of {run.best.lr:g}" in run.report().read_text()
    assert session.run(job | {"name": "swept", "sweep": {}}) == run
    assert_reproduced(session, run)

    more = session.run(job | {"name": "swept", "sweep": {"trials": len(run.trials) + 1}})
    assert (more.path, len(more.trials)) == (run.path, len(run.trials) + 1)
    assert_mirrored(more, f"sqlite:///{job['output']}/mlflow.db")


def test_a_run_that_learns_nothing_decays_early_and_its_spec_gives_the_same_adapter(session, job):
    run = session.run(orc.load_spec(job, {"name": "flat", "train.lr": 1e-6}))
    rates = local.column(metrics(run, run.best), "lr")
    assert len(rates) == 27 < 8 * 5 and rates[17] == 1e-6 > 5 * rates[-1]
    assert "had stopped improving" in repr(run)
    assert_reproduced(session, run)


@pytest.mark.acceptance
def test_a_leader_that_overfits_is_decayed_from_its_best_checkpoint(session, job, tmp_path):
    # Learning which words occur helps on these rows, and learning their order does harm.
    rows = tiny_data.rows(6, start=26)
    backwards = [row | {"completion": " ".join(reversed(row["completion"].split()))} for row in rows]
    changes = {"name": "overfit", "data.eval": tiny_data.write_jsonl(tmp_path / "eval.jsonl", backwards)}
    changes |= {"train.lr": 2e-3, "train.batch_size": 8}
    changes |= {"sweep": {"search": "auto", "space": {"lora.r": [64]}, "trials": 2}}
    run = session.run(orc.load_spec(job, changes))
    leader, decayed = (metrics(run, trial) for trial in run.trials)
    best = min(leader, key=lambda record: record.get("eval_loss", math.inf))["step"]
    assert decayed[:best] == leader[:best]  # their times too, so they were not trained again
    assert best < len(decayed) < len(leader) and decayed[-1]["lr"] < decayed[best - 1]["lr"]
    assert run.best.id == "t002"
    assert_reproduced(session, run)


def test_a_time_budget_ends_with_a_decayed_winner_and_more_time_goes_on_from_before_that(
    session, job, tiny, tmp_path
):
    paced = Paced(tiny(), tmp_path)
    timed = job | {"name": "timed", "model": paced.model, "train": {"batch_size": 4, "eval_every": 20}}
    run = session.run(timed | {"sweep": {"max_time": "10s", "trials": 1}})
    steps = metrics(run, run.best)
    assert (run.out_of_time, run.best.status) == (True, "finished") and len(steps) < 27
    stable = run.best.steps * 2 // 3
    assert [record["step"] for record in steps if "eval_loss" in record] == [stable, run.best.steps]
    assert steps[-1]["lr"] == pytest.approx(steps[stable - 1]["lr"] / (run.best.steps - stable))
    paced.release()
    assert_reproduced(session, run)

    longer = session.run(timed | {"sweep": {"max_time": "1h", "trials": 1}})
    assert (longer.path, longer.best.id, longer.out_of_time) == (run.path, "t002", False)
    assert metrics(longer, longer.best)[0] == steps[0]  # its time too, so it was not trained again
    assert local.column(metrics(longer, longer.best), "step") == list(range(1, 41))
