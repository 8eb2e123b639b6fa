"""A run stays on the commits of the data sets, the tokenizer and the encoder that it began with."""

import shutil
from pathlib import Path

import pytest
import torch

import orchestrator as orc
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.driver.request import make_requests
from orchestrator.run_folder.folder import read_identity, start_run
from workers.data.sources import commits_of
from workers.model.load import load_model
from workers.storage import Folder


@pytest.fixture
def start(hub, tiny, tmp_path):
    """Begins or resumes a run as the driver does, as far as storing it."""
    hub.commit("me/rows", rows("first"))
    tree = {"name": "job", "output": tmp_path / "runs", "model": {"name": tiny()}}

    def start(keys=None):
        (request,) = make_requests([orc.load_spec(tree | {"data": {"train": "hf://datasets/me/rows"}}, keys)])
        stored = read_identity(request.folder)
        inputs = open_inputs(stored.pinned(request.spec) if stored else request.spec)
        commits = commits_of(request.sources) | inputs.commits
        start_run(request.folder, request.spec, inputs.spec.model.revision, request.contents, commits)
        return request, inputs

    return start


def rows(answer):
    return {"train.csv": f"prompt,completion\nq,{answer}\n", "test.csv": f"prompt,completion\nr,{answer}\n"}


def read(started):
    """The run's folder, and the answers in its files."""
    request = started[0]
    records = [record for source in request.sources for record in source.records()]
    return request.folder.name, *(record.parse()["completion"] for record in records)


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_a_run_stays_on_its_data_sets_commit_and_a_new_run_takes_the_newest(hub, start, tmp_path):
    keys = {"data.eval": "hf://datasets/me/rows/test.csv"}
    assert read(start(keys)) == ("job", "first", "first")
    hub.commit("me/rows", rows("second"))
    shutil.rmtree(tmp_path / "hub")
    assert read(start(keys)) == ("job", "first", "first")
    assert read(start(keys | {"train.lr": 0.1})) == ("job-2", "second", "second")
    assert read(start(keys | {"name": "again"})) == ("again", "second", "second")
    assert orc.load_spec(tmp_path / "runs/job/spec.yaml").data.train == "hf://datasets/me/rows"


def test_naming_a_commit_keeps_the_run_only_if_it_has_the_runs_rows(hub, start):
    first = read_identity(start()[0].folder).commits["hf://datasets/me/rows"]
    second = hub.commit("me/rows", rows("second"))
    card = "---\ndataset_info: {features: [{name: completion, dtype: {class_label: {names: [a, b]}}}]}\n---\n"
    labelled = hub.commit("me/rows", rows("first") | {"README.md": card})
    found = [
        read(start({"data.train": f"hf://datasets/me/rows@{each}"})) for each in (first, second, labelled)
    ]
    assert found == [("job", "first"), ("job-2", "second"), ("job-3", "first")]
    assert read(start()) == ("job", "first")


def test_a_run_whose_commit_is_gone_goes_on_if_its_rows_are_still_there(hub, start, tmp_path):
    start()
    hub.commits.clear()
    shutil.rmtree(tmp_path / "hub")
    hub.commit("me/rows", rows("first") | {"README.md": "---\nlicense: mit\n---\n"})
    assert read(start()) == ("job", "first")


def test_a_run_stays_on_its_tokenizers_commit(hub, start, tiny):
    files, keys = files_in(tiny()), {"model.tokenizer": "me/words"}
    first = hub.commit("me/words", files)
    template = start(keys)[1].tokenizer.chat_template
    second = hub.commit("me/words", files | {"chat_template.jinja": template + "{# newer #}"})
    for name, folder, is_first in [
        ("", "job", True),
        (f"@{first}", "job", True),
        (f"@{second}", "job-2", False),
    ]:
        request, inputs = start({"model.tokenizer": f"me/words{name}"})
        assert (request.folder.name, inputs.tokenizer.chat_template == template) == (folder, is_first)
    assert start(keys)[1].spec.model.tokenizer == f"me/words@{first}"


def test_a_run_stays_on_its_encoders_commit(hub, tiny, seeing, tmp_path):
    first = hub.commit("me/eyes", files_in(seeing("siglip")))
    tree = {"model": {"name": tiny()}, "data": {"train": "rows.csv"}, "vision": {"encoder": "me/eyes"}}
    inputs = open_inputs(spec := orc.load_spec(tree))
    identity = start_run(Folder(f"{tmp_path}/job"), spec, None, {}, inputs.commits)
    hub.commit("me/eyes", files_in(seeing("clip")))
    assert identity.pinned(spec).vision.encoder == f"me/eyes@{first}"
    for each, kind in ((identity.pinned(spec), "siglip"), (spec, "clip")):
        model = load_model(each.model, torch.float32, vision=each.vision)
        assert model.config.vision_config.model_type == f"{kind}_vision_model"


def test_naming_the_commit_that_the_model_is_on_keeps_the_run(hub, start, tiny):
    files, keys = files_in(tiny()), {"model.name": "me/base"}
    first = hub.commit("me/base", files)
    start(keys)
    second = hub.commit("me/base", files | {"NOTES": "newer"})
    folders = [start(keys | {"model.revision": each})[0].folder.name for each in (first, None, second)]
    assert folders == ["job", "job", "job-2"]
