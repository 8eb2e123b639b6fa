"""Run folders as each released format stored them. An archive never changes: a new format adds another.

Each has a tiny model and its rows, an MLflow store, and two sweeps of two trials: `finished`, and
`interrupted`, which Ctrl-C stopped in its second trial. expected/resumed.json is the result that the same
release got by resuming that one.
"""

import hashlib
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from orchestrator.driver.request import make_requests
from orchestrator.driver.resume import finished_result
from orchestrator.run_folder.folder import read_spec
from tests.integration.replay import assert_mirrored, metrics
from tests.support import local
from workers.storage import Folder, digest

pytestmark = pytest.mark.slow

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.gz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    # A run keeps the absolute path of a base model that is a folder.
    written_at = str(Path(read_json(tmp_path / "runs/finished/run.json")["spec"]["output"]).parent)
    for file in tmp_path.glob("runs/*/run.json"):
        file.write_text(file.read_text().replace(written_at, str(tmp_path)))
    return tmp_path


@pytest.fixture(scope="module")
def session(cluster):
    with orc.session() as session:
        yield session


def read_json(file):
    return json.loads(file.read_text())


def as_stored(result, stored):
    """The result without the fields that later formats have added."""
    if isinstance(stored, dict):
        return {key: as_stored(result[key], stored[key]) for key in stored if key not in ("path", "format")}
    if isinstance(stored, list):
        return [as_stored(*pair) for pair in zip(result, stored, strict=True)]
    return result


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_a_run_opens_answers_and_exports(stored, name):
    run = orc.open_run(stored / "runs" / name)
    assert run.status == name
    written = read_json(Path(run.path, "result.json"))
    assert as_stored(run.to_dict(), written) == as_stored(written, written)
    assert run.best.id in run.report().read_text()
    assert orc.evaluate(run).scores["eval_loss"].tuned.value == pytest.approx(run.best.eval_loss, rel=1e-5)
    scored = pq.read_table(Path(run.best.path).with_name("eval.parquet")).to_pydict()
    assert run.generate(scored["prompt"]) == scored["answer"]
    assert orc.export(run, stored / "out", merge=True).kind == "model"


def test_a_finished_runs_spec_finds_it_and_its_journal_gives_the_same_result(stored):
    folder = stored / "runs/finished"
    written, winner = read_json(folder / "result.json"), contents(folder / "adapter")
    run = orc.run(stored / "finished.json")
    assert run.path == str(folder) and as_stored(run.to_dict(), written) == as_stored(written, written)
    assert contents(folder / "adapter") == winner
    assert run.generate(run.samples[0].prompt) == run.samples[0].after


def test_an_interrupted_run_resumes_to_the_result_that_its_release_got_and_extends(stored, session):
    folder = stored / "runs/interrupted"
    first_trial = contents(folder / "trials/t001")
    reached = read_json(max(folder.glob("trials/t002/checkpoints/*/history.json")))
    run, expected = session.run(stored / "interrupted.json"), read_json(stored / "expected/resumed.json")
    assert (run.path, run.status, run.best.id) == (str(folder), "finished", expected["best"]["id"])
    assert [trial.eval_loss for trial in run.trials] == pytest.approx(
        [trial["eval_loss"] for trial in expected["trials"]], rel=1e-5
    )
    assert metrics(run, run.trials[1])[: len(reached)] == reached  # their times too, so none was done again
    assert contents(folder / "trials/t001") == first_trial
    assert run.mlflow_run_id == expected["mlflow_run_id"]
    assert_mirrored(run, f"sqlite:///{stored}/runs/mlflow.db")
    assert_extends(stored, session, "interrupted")


def test_a_finished_run_extends(stored, session):
    assert_extends(stored, session, "finished")


def assert_extends(stored, session, name):
    """With a third trial, which wins and is published."""
    before = orc.open_run(stored / "runs" / name)
    run = session.run(orc.load_spec(stored / f"{name}.json", {"sweep.space.train.lr": [0.001, 0.01, 0.02]}))
    assert run.path == before.path and [trial.status for trial in run.trials] == ["finished"] * 3
    assert run.trials[0].eval_loss == before.trials[0].eval_loss
    assert run.best.id != before.best.id
    assert local.identical(local.tensors(Path(run.path, "adapter")), local.tensors(run.best.path))
    assert_mirrored(run, f"sqlite:///{stored}/runs/mlflow.db")


def test_an_earlier_checkpoint_trains_on_to_the_same_losses(stored):
    run, spec = orc.open_run(stored / "runs/finished"), orc.load_spec(stored / "finished.json")
    job = local.make_job(spec.model.name, stored / "shards")
    job = replace(job, spec=spec, trials=Folder(run.path) / "trials")
    shutil.rmtree(local.checkpoint_folder(job, run.best.id))
    listener = local.Listener()
    history = local.train(job, local.Worker(job, listener), run.best.id, run.best.params)
    assert listener.steps == [5, 6]
    local.assert_same_training(history, metrics(run, run.best))


def as_begun_on(stored, content):
    """Makes it as if both runs had read this training file, and got their shards from it."""
    (stored / "train.jsonl").write_bytes(content)
    for file in stored.glob("runs/*/run.json"):
        run = read_json(file)
        run["contents"]["data.train"] = digest([hashlib.sha256(content).hexdigest()])
        file.write_text(json.dumps(run))


def folder_of(stored, name, overrides=None):
    return make_requests([orc.load_spec(stored / f"{name}.json", overrides)])[0].folder.name


def test_a_run_on_a_legacy_encoding_is_the_same_run_once_that_is_given(stored):
    as_begun_on(stored, '{"prompt": "Où est ma clé ?", "completion": "À côté"}\n'.encode("cp1252"))
    with pytest.raises(orc.InputError, match=r"data\.encoding"):
        orc.run(stored / "finished.json")
    assert folder_of(stored, "interrupted", {"data.encoding": "cp1252"}) == "interrupted"
    run = orc.run(orc.load_spec(stored / "finished.json", {"data.encoding": "cp1252"}))
    assert (run.name, run.status) == ("finished", "finished")
    assert folder_of(stored, "finished", {"data.encoding": "windows-1252"}) == "finished"
    assert folder_of(stored, "finished", {"data.encoding": "cp1250"}) == "finished-2"


def test_a_run_keeps_the_special_tokens_in_its_rows_unless_it_is_told_otherwise(stored):
    assert read_spec(Folder(f"{stored}/runs/finished")).data.special_tokens == "allow"
    (request,) = make_requests([orc.load_spec(stored / "interrupted.json")])
    assert (request.folder.name, request.spec.data.special_tokens) == ("interrupted", "allow")
    assert folder_of(stored, "interrupted", {"data.special_tokens": "allow"}) == "interrupted"
    assert folder_of(stored, "interrupted", {"data.special_tokens": "bad_row"}) == "interrupted-2"


def test_a_run_whose_files_would_now_be_refused_goes_on_from_its_shards(stored, session):
    as_begun_on(stored, b'{"front": "one", "back": "two"}\n')
    with pytest.raises(orc.InputError, match=r"data\.columns"):
        folder_of(stored, "interrupted", {"train.seed": 1})
    settings = read_json(stored / "runs/interrupted/generation.json")
    run, expected = session.run(stored / "interrupted.json"), read_json(stored / "expected/resumed.json")
    assert run.name == "interrupted"
    assert run.best.eval_loss == pytest.approx(expected["best"]["eval_loss"], rel=1e-5)
    assert read_json(stored / "runs/interrupted/generation.json")["chat"] == settings["chat"]

    shutil.rmtree(stored / "runs/.shards")
    assert session.run(stored / "finished.json").name == "finished"
    with pytest.raises(orc.InputError, match=r"shards of .* are gone"):
        session.run(orc.load_spec(stored / "finished.json", {"sweep.space.train.lr": [0.001, 0.01, 0.02]}))


def test_a_finished_run_gets_more_samples_without_training(stored, session):
    def with_samples(count):
        return session.run(orc.load_spec(stored / "finished.json", {"eval.samples": count}))

    def trials(run):
        return [(trial.steps, trial.eval_loss, contents(Path(trial.path))) for trial in run.trials]

    before = orc.open_run(stored / "runs/finished")
    trained, more = trials(before), with_samples(4)
    assert (more.path, more.status, len(more.samples)) == (before.path, "finished", 4)
    assert more.samples[:3] == before.samples and trials(more) == trained


def test_fewer_samples_are_taken_from_those_that_a_run_has(stored):
    folder = stored / "runs/finished"
    samples, journal = orc.open_run(folder).samples, contents(folder / "journal")
    for count in (1, 3):
        (request,) = make_requests([orc.load_spec(stored / "finished.json", {"eval.samples": count})])
        assert finished_result(request, print).samples == samples[:count]
    assert len(samples) == 3 and contents(folder / "journal") == journal


def test_the_scores_of_a_starting_adapter_are_not_shown_as_the_bases(stored):
    plain, file = orc.open_run(stored / "runs/finished"), stored / "runs/finished/run.json"
    assert plain.start is None and plain.base.eval_loss
    identity = read_json(file)
    identity["spec"]["model"]["adapter"] = f"{stored}/runs/interrupted/adapter"
    file.write_text(json.dumps(identity))
    continued = orc.open_run(plain.path)
    assert (continued.start, continued.base.eval_loss, continued.base.metrics) == (plain.base, None, {})
