"""Which registered version has the alias."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.dataprep.cache import Prepared, ShardCache
from orchestrator.driver.maintenance import caught_up
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.result import Scores, scores_of
from orchestrator.tracking.alias import worse_than
from orchestrator.tracking.score_tags import score_tags
from workers.data.example import Example, TokenSequence
from workers.data.shards import write_split
from workers.storage import Folder

pytestmark = pytest.mark.slow

CHAMPION = {"tracking.register": "helper", "tracking.alias": "champion"}


def champion(client):
    version = client.get_registered_model("helper").aliases.get("champion")
    return version and client.get_model_version("helper", version).run_id


def row(prompt, ids, untrained=1):
    weights = [0.0] * untrained + [1.0] * (len(ids) - untrained)
    return Example((TokenSequence.of(ids, weights),), prompt, "a reply", origin=f"line {len(ids)}")


ROWS = [row("one", [1, 2, 3]), row("two", [1, 4])]


def hold_out(spec, rows):
    """Gives a finished run shards with these held-out rows, and returns its result."""
    file, cache = Path(spec.output, spec.name, "result.json"), ShardCache(spec.output, spec.name)
    result = json.loads(file.read_text())
    result["data"]["fingerprint"] = spec.name
    file.write_text(json.dumps(result))
    run, held_out = orc.open_run(file.parent), write_split(cache.folder / "eval", rows)
    counts = replace(run.data, train_rows=0, eval_rows=len(rows))
    cache.write_manifest(Prepared(held_out, held_out, counts, 0, {}))
    return run


def test_scores_compare_only_if_they_measured_the_same(finished):
    spec = finished("job")

    def tags(rows, pattern="a"):
        run = hold_out(spec, rows)
        run = replace(run, best=replace(run.best, metrics={"regex": 0.5}))
        return set(score_tags(orc.load_spec(spec, {"eval.metrics": [{"pattern": pattern}]}), run).items())

    def shared(*other):
        return {name for name, _ in tags(ROWS) & tags(*other)}

    assert shared(ROWS[::-1]) == {"eval_loss", "regex"}
    assert shared([ROWS[0], row("two", [1, 9, 9, 4], untrained=3)]) == {
        "eval_loss",
        "regex",
    }  # a system prompt
    assert shared([ROWS[0], row("two", [1, 5])]) == {"regex"}  # another tokenizer
    assert shared(ROWS, "b") == {"eval_loss"}
    assert shared(ROWS[:1]) == shared([ROWS[0], row("three", [1, 4])]) == set()


def test_a_winner_that_is_worse_than_the_holder_on_the_same_rows_leaves_it_the_alias(
    trained, finished, client, output
):
    def run(name, loss, rows=ROWS):
        hold_out(spec := finished(name, CHAMPION), rows)
        for event in (output / name / "journal").iterdir():
            event.write_text(event.read_text().replace(repr(trained.best.eval_loss), repr(loss)))
        return orc.run(spec)

    first, worse = run("first", 0.2), run("worse", 0.3)
    assert champion(client) == first.best.mlflow_run_id
    assert "worse than version 1 on the same held-out rows (eval_loss 0.3 against 0.2)" in worse.findings[-1]
    assert run("better", 0.1).best.mlflow_run_id == champion(client)
    assert run("other-rows", 0.4, ROWS[:1]).best.mlflow_run_id == champion(client)


@pytest.mark.parametrize(
    ("goal", "other", "end", "is_worse"),
    [
        (("eval_loss", "min"), Scores(2.0), Scores(2.1), True),
        (("eval_loss", "min"), Scores(2.0), Scores(2.0), False),
        (("f1", "max"), Scores(2.0), Scores(3.0, {"f1": 0.0}), False),
        (("eval_loss", "min"), Scores(None), Scores(None), False),
        (("f1", "max"), Scores(2.0, {"f1": 0.5}), Scores(1.0, {"f1": 0.4}), True),
        (("f1", "max"), Scores(2.0, {"f1": 0.5}), Scores(3.0, {"f1": 0.6}), False),
        (("f1", "max"), Scores(2.0, {"f1": 0.0}), Scores(3.0, {"f1": 0.0}), True),
        (("f1", "max"), Scores(None, {"f1": 0.5}), Scores(None, {"f1": 0.4}), True),
    ],
)
def test_worse_means_by_the_runs_own_goal(trained, goal, other, end, is_worse):
    best = replace(trained.best, eval_loss=end.eval_loss, metrics=end.metrics)
    run = replace(trained, metric=goal[0], mode=goal[1], best=best)
    assert bool(worse_than(scores_of(other), run)) == is_worse


def test_a_run_that_ends_worse_than_it_began_is_registered_without_the_alias(finished, client, output):
    good, spec = orc.run(finished("good", CHAMPION)), finished("bad", CHAMPION)
    Journal(Folder(str(output / "bad"))).record_baseline({"eval_loss": good.best.eval_loss - 0.5})
    bad = orc.run(spec)
    assert (bad.registered_model, bad.publish_errors) == ("models:/helper/2", {})
    assert champion(client) == good.best.mlflow_run_id
    assert "did not get the alias champion: it is worse" in repr(orc.open_run(bad.path)).replace("\n", " ")


def test_an_outage_does_not_make_a_run_forget_its_version(finished, monkeypatch):
    orc.run(spec := finished("job", CHAMPION))
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "nowhere://")
    run = orc.run(spec)
    assert run.publish_errors and orc.open_run(run.path).registered_model == "models:/helper/1"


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
