"""When the winner's folder is written again, and when it is left alone."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.driver.publish import publish_winner
from orchestrator.run_folder.folder import read_spec
from tests.support.finished import finished_run
from workers.storage import Folder


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return finished_run(tiny(), tmp_path_factory.mktemp("published"))


@pytest.fixture(params=["with .winner.json", "from before .winner.json"])
def run(request, original, tmp_path):
    path = Path(shutil.copytree(original.path, tmp_path / "job"))
    if request.param.startswith("from before"):
        (path / ".winner.json").unlink()
    return orc.open_run(path)


def publish(run):
    publish_winner(Folder(run.path), read_spec(Folder(run.path)), run)
    return Path(run.path, "adapter/README.md").read_text()


def test_an_edited_card_stays_until_the_winner_changes(run):
    card = Path(run.path, "adapter/README.md")
    card.write_text(edited := card.read_text() + "My notes.")
    assert publish(run) == edited
    longer = replace(run, best=replace(run.best, steps=run.best.steps + 1))
    assert f"{longer.best.steps} steps" in (rewritten := publish(longer)) and "My notes." not in rewritten


def test_a_winner_with_no_card_is_written_again_with_the_trials_files(run):
    card = Path(run.path, "adapter/README.md")
    before = card.read_text()
    card.unlink()
    assert publish(run) == before
    assert set(Folder(str(card.parent)).names()) == {*Folder(run.best.path).names(), "README.md"}


def test_a_card_may_be_replaced_whole(original, tmp_path):
    path = Path(shutil.copytree(original.path, tmp_path / "job"))
    (path / "adapter/README.md").write_text("All mine.")
    assert publish(orc.open_run(path)) == "All mine."
