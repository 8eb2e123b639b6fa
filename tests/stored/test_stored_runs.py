"""Run folders as released formats stored them. An archive is never changed: a new format adds another.

Each has a tiny model, its rows, job.json and the finished sweep in runs/job.
"""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

import orchestrator as orc
from tests.integration.replay import metrics
from tests.support import local
from workers.storage import Folder

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.gz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def outcome(result):
    """All but where it lies and where it is tracked."""
    if isinstance(result, dict):
        return {key: outcome(value) for key, value in result.items() if key not in ("path", "mlflow_run_id")}
    return [outcome(item) for item in result] if isinstance(result, list) else result


@pytest.mark.slow
def test_its_spec_still_finds_it_and_its_journal_gives_the_same_result(stored):
    written = json.loads((stored / "runs/job/result.json").read_text())
    assert outcome(orc.open_run(stored / "runs/job").to_dict()) == outcome(written)
    winner = {file: file.read_bytes() for file in (stored / "runs/job/adapter").iterdir()}
    run = orc.run(stored / "job.json")
    assert all(file.read_bytes() == content for file, content in winner.items())
    assert orc.evaluate(run).scores["eval_loss"].tuned.value == pytest.approx(run.best.eval_loss, rel=1e-5)
    assert orc.export(run, stored / "out", merge=True).kind == "model"
    assert run.path == str(stored / "runs/job") and outcome(run.to_dict()) == outcome(written)
    assert run.generate(run.samples[0].prompt) == run.samples[0].after
    assert run.best.id in run.report().read_text()


def test_its_checkpoint_still_trains_on_to_the_same_losses(stored):
    run, spec = orc.open_run(stored / "runs/job"), orc.load_spec(stored / "job.json")
    job = local.make_job(spec.model.name, stored / "shards")
    job = replace(job, spec=spec, trials=Folder(run.path) / "trials")
    shutil.rmtree(local.checkpoint_folder(job, run.best.id))
    listener = local.Listener()
    history = local.train(job, local.Worker(job, listener), run.best.id, run.best.params)
    assert listener.steps == [5, 6]
    local.assert_same_training(history, metrics(run, run.best))
