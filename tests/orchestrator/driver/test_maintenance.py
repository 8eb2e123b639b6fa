import json
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.driver.maintenance import caught_up
from orchestrator.run_folder.folder import read_identity, read_spec
from orchestrator.tracking import Tracker, is_behind
from tests.support.finished import finished_run
from workers.storage import Folder


@pytest.mark.slow
def test_a_killed_drivers_run_is_sent_to_mlflow_and_stored_as_interrupted(tiny, tmp_path):
    folder = Folder(finished_run(tiny(), tmp_path).path)
    result = Path(folder.file("result.json"))
    result.write_text(json.dumps(json.loads(result.read_text()) | {"status": "running"}))
    assert caught_up(folder.path).mlflow_run_id is None  # MLflow has missed nothing
    Tracker(folder, read_spec(folder), read_identity(folder).id, None, print).start()  # and never finishes
    assert is_behind(folder)

    run = caught_up(folder.path)
    assert run.mlflow_run_id and run.best.mlflow_run_id and not is_behind(folder)
    assert json.loads(result.read_text())["status"] == "interrupted"
    assert orc.open_run(folder.path) == run
