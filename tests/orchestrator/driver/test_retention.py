"""What stays on disk when a trial ends, what `clean` frees, and what happens if the best step is gone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.dataprep.cache import DataSummary
from orchestrator.driver.cleaning import Cleanup
from orchestrator.driver.publish import publish_trial, publish_winner, summarize
from orchestrator.filenames import RESULT, SETTINGS
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.lock import lock_run
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.findings import lost_weights
from orchestrator.sweep.retention import trim_checkpoints
from tests.support import tiny as tiny_data
from tests.support.finished import MADE_UP_SETTINGS
from workers.contract.checkpoint import OPTIMIZER, WEIGHTS, Checkpoints
from workers.contract.protocol import WorkResult, kept_record
from workers.contract.schedule import Schedule
from workers.errors import StoreError
from workers.spec import Spec
from workers.storage import PARTIAL, Folder

SCHEDULE = Schedule(1e-3, 4, 0, 2, 2, "linear", [1, 2, 3, 4], is_flexible=True)
ASHA = {"sweep": {"search": "random", "scheduler": "asha", "space": {"lora.r": [2, 4]}}}
RACE = {"sweep": {"search": "auto", "space": {"lora.r": [2, 4]}}}


class Played:
    """A run folder whose trials have the given losses, and files that say which step they are from."""

    def __init__(self, output, name="job", **sections):
        tree = {"name": name, "output": str(output), "model": {"name": "m"}, "data": {"train": "t.jsonl"}}
        self.spec, self.folder = Spec.model_validate(tree | sections), Folder(str(output / name))
        self.data = DataSummary(20, 16, 4, {}, {}, 0, fingerprint=f"of-{name}")
        self.plan, self.journal = self.data.plan(self.spec), Journal(self.folder)
        start_run(self.folder, self.spec, None, {})
        self.folder.write_json(SETTINGS, MADE_UP_SETTINGS)
        (Folder(str(output)) / ".shards" / self.data.fingerprint).write("shard", b"tokens")

    def checkpoints(self, state):
        return Checkpoints(self.folder / "trials" / state.id)

    def train(self, losses, state=None):
        state = state or self.journal.record_suggestion({}, SCHEDULE)
        for loss in losses:
            history = [*state.history, {"step": len(state.history) + 1, "loss": 1.0, "eval_loss": loss}]
            with self.checkpoints(state).writing(
                history, kept_record(history, self.spec)["step"], 1
            ) as stage:
                (stage / WEIGHTS).mkdir()
                (stage / WEIGHTS / "origin").write_text(f"step {len(history)}")
                (stage / OPTIMIZER).write_text("moments")
            state = replace(state, history=history)
        return state

    def end(self, state, status="finished", **fields):
        state = replace(state, status=status, **fields)
        self.journal.record_report(publish_trial(self.folder, self.spec, tiny_data.tokenizer(), state))
        return Journal(self.folder).trials[state.id]

    def finish(self, status="finished"):
        result = replace(summarize(self.folder, self.spec, self.data, self.journal), status=status)
        publish_winner(self.folder, self.spec, result)
        self.folder.write_json(RESULT, result.to_dict())
        return result

    def published(self, state):
        return Path(self.folder.path, "trials", state.id, "adapter/origin").read_text()


@pytest.mark.parametrize(
    ("sections", "status", "cut_short", "while_running", "at_the_end"),
    [
        ({}, "finished", False, [], []),
        (ASHA, "stopped", False, [], []),
        (ASHA, "stopped", True, [3], [3]),
        (ASHA, "failed", False, [1, 2, 3], [1, 2, 3]),
        (RACE, "diverged", False, [], []),
        (RACE, "stopped", False, [1, 3], [3]),
        (RACE, "finished", False, [1], []),
        (RACE, "finished", True, [1, 2], [1, 2]),
    ],
)
def test_an_ended_trial_keeps_only_what_it_needs_to_go_on(
    sections, status, cut_short, while_running, at_the_end, tmp_path
):
    run = Played(tmp_path, **sections)
    state = run.end(run.train([0.1, 0.3, 0.2]), status, cut_short=cut_short)
    for is_over, expected in ((False, while_running), (True, at_the_end)):
        trim_checkpoints(run.folder, run.plan, state, is_over)
        assert run.checkpoints(state).steps() == expected


def test_whoever_asks_for_more_checkpoints_keeps_their_weights_but_no_optimizer(tmp_path):
    run = Played(tmp_path, train={"keep_checkpoints": 3})
    trim_checkpoints(run.folder, run.plan, state := run.end(run.train([0.3, 0.2, 0.1])))
    assert all(map(run.checkpoints(state).has_weights, (1, 2, 3))) and not list(tmp_path.rglob(OPTIMIZER))


def test_a_trial_that_goes_on_after_trimming_still_keeps_its_best_step(tmp_path):
    run = Played(tmp_path, **RACE)
    trim_checkpoints(run.folder, run.plan, state := run.end(run.train([0.1, 0.3]), "stopped"), True)
    state = run.end(run.train([0.4, 0.2], run.journal.record_reopening(state)))
    assert (state.lost, run.published(state), run.finish().best.eval_loss) == ([], "step 1", 0.1)


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda step: Path(step, "weights/origin").write_text("?")])
def test_without_its_best_step_a_trial_keeps_the_next_best_with_that_ones_score(harm, tmp_path):
    run = Played(tmp_path)
    state = run.train([0.4, 0.1, 0.2, 0.3])
    harm(run.checkpoints(state).at(2).path)
    state = run.end(state)
    assert (run.published(state), run.finish().best.eval_loss) == ("step 3", 0.2)
    assert "step 2 (eval_loss 0.1) was deleted or damaged, so the trial keeps step 3" in lost_weights(
        run.spec, state
    )


def test_a_trial_that_ends_behind_its_journal_is_scored_and_kept_as_it_is(tmp_path):
    run = Played(tmp_path, **RACE)
    run.journal.record_report(state := run.train([0.9, 0.7, 0.1]))
    run.checkpoints(state).at(3).delete()
    stopper = EarlyStopper(run.plan, run.journal)
    state = run.end(stopper.decide(state, WorkResult(history=state.history[:2]), out_of_time=True), "stopped")
    assert (run.published(state), run.finish().best.eval_loss) == ("step 2", 0.7)
    trim_checkpoints(run.folder, run.plan, state, run_is_over=True)
    assert run.checkpoints(state).steps() == [2]


def test_checkpoints_that_are_all_out_of_reach_end_no_trial(tmp_path):
    run = Played(tmp_path)
    state = run.train([0.2, 0.1])
    (tmp_path / "job/trials/t001/checkpoints").rename(tmp_path / "away")
    with pytest.raises(StoreError, match="The same command goes on"):
        run.end(state)
    assert Journal(run.folder).trials["t001"].status == "running"


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name not in (".lock", ".gate"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@pytest.fixture
def crowded(tmp_path):
    """An output folder as an earlier release left it, with every checkpoint."""
    done = Played(tmp_path, "done", **RACE)
    done.end(done.train([0.3, 0.1]))
    done.end(done.train([0.2, 0.4]), "stopped")
    done.finish()
    paused = Played(tmp_path, "paused")
    paused.journal.record_report(paused.train([0.2, 0.3]))
    paused.finish("interrupted")
    for name in (".data/rows.jsonl", ".page/data/1/up.csv", f"done/trials/t001/{PARTIAL}1/half"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("rows")
    return tmp_path


def clean(*arguments, answer=None):
    done = CliRunner().invoke(app, ["clean", *map(str, arguments)], input=answer)
    assert done.exit_code == 0, (done.output, done.exception)
    return done


@pytest.mark.parametrize("answer", [None, "n\n", "\n"])
def test_clean_lists_and_removes_nothing_without_a_yes(crowded, answer):
    before = files(crowded)
    assert "done/trials/t001/checkpoints/step-000001" in clean(crowded, answer=answer).stdout
    assert files(crowded) == before


@pytest.mark.parametrize(("options", "answer"), [(["--yes"], None), ([], "y\n")])
def test_clean_frees_what_no_run_needs_and_nothing_else(crowded, options, answer):
    before, result = files(crowded), orc.open_run(crowded / "done")
    clean(crowded, *options, answer=answer)
    gone = (".shards/of-done", "done/trials/t001/checkpoints", f"done/trials/t001/{PARTIAL}")
    gone += ("done/trials/t002/checkpoints/step-000001",)
    assert files(crowded) == {name: text for name, text in before.items() if not name.startswith(gone)}
    assert orc.open_run(crowded / "done") == result
    assert json.loads(clean(crowded, "--json").stdout) == []


def test_clean_names_a_folder_that_it_cannot_read_and_removes_nothing(crowded):
    Folder(str(crowded / "odd")).write("run.json", b"{}")
    before, done = files(crowded), CliRunner().invoke(app, ["clean", str(crowded), "--yes"])
    assert (done.exit_code, files(crowded)) == (2, before) and "odd/run.json is not that of" in done.stderr


def test_clean_spares_a_run_that_starts_while_the_list_is_read(crowded):
    before, cleanup = files(crowded), Cleanup.of(crowded)
    assert (listed := cleanup.removable())
    with lock_run(Folder(str(crowded / "done"))):
        assert cleanup.remove(listed) == []
        assert "done is running" in clean(crowded, "--yes").stdout
    assert files(crowded) == before


def test_clean_spares_a_checkpoint_that_is_the_only_copy_or_the_start_of_another_run(crowded):
    trial = crowded / "done/trials/t001"
    shutil.rmtree(trial / "adapter")
    Played(crowded, "next", model={"name": "m", "adapter": f"{trial}/checkpoints/step-000001/weights"})
    clean(crowded / "done", "--yes")
    assert Checkpoints(Folder(str(trial))).steps() == [1, 2]
    assert (crowded / ".shards/of-done").exists()  # only the run was named
