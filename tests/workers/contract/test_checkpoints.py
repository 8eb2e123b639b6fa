import json
from pathlib import Path

import pytest

from workers.contract.checkpoint import FORMAT, Checkpoints
from workers.errors import InputError
from workers.storage import Folder


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Folder(str(tmp_path)))


def save(checkpoints, step, kept_step=None):
    with checkpoints.writing([{"step": n} for n in range(1, step + 1)], kept_step, 1.0) as folder:
        (folder / "tensors").write_text(f"of step {step}")


def test_a_write_that_fails_leaves_the_earlier_checkpoint_the_newest(checkpoints):
    save(checkpoints, 1)
    with pytest.raises(OSError), checkpoints.writing([{}, {}], None, 1.0) as folder:
        (folder / "tensors").write_text("half")
        raise OSError("disk full")
    assert checkpoints.steps() == [1]


def test_pruning_spares_the_newest_and_the_kept_weights(checkpoints):
    for step, kept_step in ((1, 1), (2, 2), (3, 2), (4, 2), (5, 5)):
        save(checkpoints, step, kept_step)
        checkpoints.prune(step, keep=2)
    assert checkpoints.steps() == [2, 4, 5]


def test_damaged_kept_weights_cost_no_later_step_and_are_not_taken_over(checkpoints, tmp_path):
    for step, kept_step in ((1, 1), (2, 2), (3, 2)):
        save(checkpoints, step, kept_step)
    assert len(Checkpoints(Folder(str(tmp_path / "before"))).copy_from(checkpoints, 9)) == 3
    Path(checkpoints.at(2).file("tensors")).write_text("of step X")  # the same size
    assert len(checkpoints.newest(9, pytest.fail).history) == 3
    assert [checkpoints.has_weights(step) for step in (1, 2, 3)] == [True, False, True]
    assert Checkpoints(Folder(str(tmp_path / "after"))).copy_from(checkpoints, 9) == []


def test_a_manifest_that_cannot_be_read_just_now_is_not_taken_for_damage(checkpoints):
    for step in (1, 2):
        save(checkpoints, step, kept_step=1)
    manifest = Path(checkpoints.at(2).file("manifest.json"))
    manifest.unlink()
    manifest.symlink_to(manifest)  # which fails as a lost mount does, and for root too
    for act in (lambda: checkpoints.newest(9, print), lambda: checkpoints.prune(2, keep=1)):
        with pytest.raises(OSError):
            act()
    assert checkpoints.steps() == [1, 2]


def test_a_checkpoint_from_a_later_release_is_refused_and_not_passed_over(checkpoints):
    save(checkpoints, 1)
    Path(checkpoints.at(1).file("manifest.json")).write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        checkpoints.newest(1, print)
