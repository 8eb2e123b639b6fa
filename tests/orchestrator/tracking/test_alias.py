"""Which registered version has the alias."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import orchestrator as orc
from orchestrator.driver.maintenance import caught_up
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.result import Scores
from orchestrator.tracking.alias import worse_than_at_start
from workers.storage import Folder

pytestmark = pytest.mark.slow

CHAMPION = {"tracking.register": "helper", "tracking.alias": "champion"}


def champion(client):
    version = client.get_registered_model("helper").aliases.get("champion")
    return version and client.get_model_version("helper", version).run_id


@pytest.mark.parametrize(
    ("goal", "base", "start", "end", "is_worse"),
    [
        (("eval_loss", "min"), Scores(2.0), None, Scores(2.1), True),
        (("eval_loss", "min"), Scores(2.0), None, Scores(2.0), False),
        (("eval_loss", "min"), Scores(2.0), Scores(1.0), Scores(1.5), True),
        (("eval_loss", "min"), Scores(2.0), Scores(9.0), Scores(3.0), False),
        (("eval_loss", "min"), Scores(None), None, Scores(None), False),
        (("f1", "max"), Scores(2.0, {"f1": 0.5}), None, Scores(1.0, {"f1": 0.4}), True),
        (("f1", "max"), Scores(2.0, {"f1": 0.5}), None, Scores(3.0, {"f1": 0.6}), False),
        (("f1", "max"), Scores(2.0, {"f1": 0.0}), None, Scores(3.0, {"f1": 0.0}), True),
        (("f1", "max"), Scores(None, {"f1": 0.5}), None, Scores(None, {"f1": 0.4}), True),
    ],
)
def test_worse_means_by_the_runs_own_goal_against_where_it_began(trained, goal, base, start, end, is_worse):
    best = replace(trained.best, eval_loss=end.eval_loss, metrics=end.metrics)
    run = replace(trained, metric=goal[0], mode=goal[1], base=base, start=start, best=best)
    assert bool(worse_than_at_start(run)) == is_worse


def test_a_run_that_ends_worse_than_it_began_is_registered_without_the_alias(finished, client, output):
    good, spec = orc.run(finished("good", CHAMPION)), finished("bad", CHAMPION)
    Journal(Folder(str(output / "bad"))).record_baseline({"eval_loss": good.best.eval_loss - 0.5})
    bad = orc.run(spec)
    assert (bad.registered_model, bad.publish_errors) == ("models:/helper/2", {})
    assert champion(client) == good.best.mlflow_run_id
    assert "did not get the alias champion: it is worse" in repr(orc.open_run(bad.path)).replace("\n", " ")


@pytest.mark.parametrize("release", ["this", "earlier"])
def test_a_job_whose_version_was_deleted_does_not_take_the_alias_again(finished, client, output, release):
    specs = [finished(name, CHAMPION) for name in ("kept", "withdrawn")]
    kept, withdrawn = map(orc.run, specs)
    assert champion(client) == withdrawn.best.mlflow_run_id
    if release == "earlier":  # which noted the alias only on the version
        with closing(sqlite3.connect(output / "mlflow.db")) as store, store:
            assert store.execute("DELETE FROM tags WHERE key LIKE 'orchestrator.alias.%'").rowcount == 2
        client.set_model_version_tag("helper", "1", "orchestrator.alias.champion", "given")
        orc.run(specs[0])
        assert champion(client) == withdrawn.best.mlflow_run_id
    client.delete_model_version("helper", "2")
    client.set_registered_model_alias("helper", "champion", "1")
    for _ in range(2):
        again = orc.run(specs[1])
        assert again.registered_model == "models:/helper/3" and "was deleted" in again.findings[-1]
        assert champion(client) == kept.best.mlflow_run_id


def test_runs_that_are_registered_late_leave_the_alias_with_the_newest(finished, client, monkeypatch):
    specs = [finished(name, CHAMPION) for name in ("first", "second", "third")]
    with monkeypatch.context() as outage:
        outage.setenv("MLFLOW_REGISTRY_URI", "nowhere://")
        first, second, third = map(orc.run, specs)
    assert first.publish_errors.keys() == {"tracking.register"}
    holders = [caught_up(run.path).registered_model and champion(client) for run in (first, third, second)]
    assert holders == [run.best.mlflow_run_id for run in (first, third, third)]
    assert orc.open_run(first.path).publish_errors == {}


def test_an_old_job_sent_to_another_experiment_leaves_the_alias_but_one_asked_for_takes_it(finished, client):
    oldest, old = finished("oldest"), finished("old", CHAMPION)
    *_, new = map(orc.run, (oldest, old, finished("new", CHAMPION)))
    orc.run(orc.load_spec(old, {"tracking.experiment": "archive"}))
    assert champion(client) == new.best.mlflow_run_id
    asked = orc.run(orc.load_spec(oldest, CHAMPION))
    assert champion(client) == asked.best.mlflow_run_id
