from pathlib import Path

import pytest

from tests.support.finished import finished_run
from tests.support.hub import WRITER
from workers.storage import files_under


@pytest.fixture(autouse=True)
def logged_in(hub, tiny, monkeypatch):
    """Sets a token that can write, and puts a base model on the Hub."""
    monkeypatch.setenv("HF_TOKEN", WRITER)
    hub.commit("team/base", {file.name: file.read_bytes() for file in files_under(Path(tiny()))})


@pytest.fixture(scope="package")
def runs():
    return []


@pytest.fixture
def trained(runs, logged_in, tmp_path_factory):
    """A finished run on the Hub's base, trained once. No test may change it."""
    if not runs:
        settings = {"data.system": 'Say "sun"', "train.lr": 0.02}
        runs.append(finished_run("team/base", tmp_path_factory.mktemp("on_hub"), settings))
    return runs[0]
