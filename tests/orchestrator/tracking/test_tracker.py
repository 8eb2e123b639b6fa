"""The tracker against a real MLflow store, with and without its thread."""

import threading

import pytest
from mlflow import MlflowClient

from orchestrator.run_folder.folder import read_spec
from orchestrator.tracking import Tracker, is_behind, tracking_uri
from orchestrator.tracking.sync import PARENT
from tests.support.finished import finished_run
from workers.storage import Folder

pytestmark = pytest.mark.slow


def test_a_tracker_acts_only_when_asked_and_a_later_one_sends_only_what_is_missing(tiny, tmp_path):
    run = finished_run(tiny(), tmp_path)
    folder = Folder(run.path)
    spec, notes = read_spec(folder), []
    records = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}]

    threads = set(threading.enumerate())
    first = Tracker(folder, spec, "id", None, notes.append)
    assert not is_behind(folder)
    assert set(threading.enumerate()) <= threads
    first.finish(run, {run.best.id: records})
    assert first.ids.keys() == {PARENT, run.best.id} and not is_behind(folder)

    second = Tracker(folder, spec, "id", None, notes.append)
    second.start()
    assert is_behind(folder)
    second.finish(run, {run.best.id: records})
    assert (second.ids, is_behind(folder), notes) == (first.ids, False, [])

    client = MlflowClient(tracking_uri(None, spec.output))
    losses = client.get_metric_history(first.ids[run.best.id], "loss")
    assert sorted((point.step, point.value) for point in losses) == [(1, 2.0), (2, 1.0)]
    assert client.get_run(first.ids[run.best.id]).data.metrics.keys() == {"loss", "kept_eval_loss"}
    assert client.get_run(first.ids[PARENT]).data.metrics.keys() == {"base_eval_loss", "best_eval_loss"}
