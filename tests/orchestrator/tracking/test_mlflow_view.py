"""What a sweep looks like in MLflow. tests/acceptance/test_mlflow_page.py opens the same in a browser."""

import json
from dataclasses import replace

import pytest

import orchestrator as orc
from orchestrator.run_folder.result import Sample
from orchestrator.tracking import Tracker
from orchestrator.tracking.sync import PARENT
from workers.storage import Folder

pytestmark = pytest.mark.slow


def test_the_marks_follow_the_winner_and_leave_what_the_user_has_written(finished, client, output):
    spec, folder = finished("job"), Folder(f"{output}/job")
    run = orc.open_run(folder.path)
    trials = [replace(run.best, id=f"t00{n}", params={"lora.r": n}, path=None) for n in (1, 2, 3)]

    def sync(best, answer):
        tracker = Tracker(folder, spec, "id", None, pytest.fail)
        samples = [Sample("007", "b", "c", answer)]
        tracker.finish(replace(run, trials=trials, best=best, samples=samples, findings=["<b>x</b>"]), {})
        return tracker.ids, {key: client.get_run(id_) for key, id_ in tracker.ids.items()}

    ids, runs = sync(trials[0], "first")
    assert [runs[trial.id].info.run_name for trial in trials] == ["job/t001 (winner)", "job/t002", "job/t003"]
    description = runs[PARENT].data.tags["mlflow.note.content"]
    assert "**t001 (winner):**" in description and "<b>" not in description
    view = json.loads(client.get_experiment("1").tags[f"mlflow.sharedViewState.{ids[PARENT]}"])
    params = [column for column in json.loads(view["state"])["selectedColumns"] if "params" in column]
    assert params == ["params.`train.lr`", "params.`lora.r`"]

    _, runs = sync(trials[1], "second")
    assert [runs[trial.id].info.run_name for trial in trials] == ["job/t001", "job/t002 (winner)", "job/t003"]
    assert "**t002" in runs[PARENT].data.tags["mlflow.note.content"]
    assert client.load_table("1", "samples.json")["after"].tolist() == ["second"]

    client.update_run(ids["t003"], name="mine")
    client.set_tag(ids[PARENT], "mlflow.note.content", "My notes")
    _, runs = sync(trials[2], "second")
    assert [found.info.run_name for found in client.search_runs(["1"], "tags.winner = 'true'")] == ["mine"]
    assert runs[PARENT].data.tags["mlflow.note.content"] == "My notes"
