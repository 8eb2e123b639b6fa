"""Where the losses of `eval.sets` are shown, and what they decide."""

import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from orchestrator.reporting.charts import overview
from orchestrator.reporting.console import as_text
from orchestrator.sweep.bootstrap import with_gaps
from tests.support import plain
from tests.support.eval_sets import ROWS
from tests.support.finished import finished_run
from tests.support.tiny import write_jsonl

CHAT = "eval_chat_loss"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    (folder / "prose.txt").write_text("red sun\n\nblue moon\n")
    sets = {"chat": write_jsonl(folder / "chat.jsonl", ROWS), "prose": str(folder / "prose.txt")}
    finished = finished_run(tiny(), folder, {"eval.sets": sets, "train.eval_every": 2, "train.lr": 0.02})
    (folder / "chat.jsonl").unlink()  # the run has its rows
    return finished


@pytest.fixture
def copy(run, tmp_path):
    return orc.open_run(shutil.copytree(run.path, tmp_path / "job"))


def test_each_report_has_the_sets_beside_the_main_score(run):
    before, after = run.base.metrics[CHAT], run.best.metrics[CHAT]
    assert f"Loss on chat: {before:.4f} → {after:.4f} on 5 rows" in as_text(run)
    assert run.metric == "eval_loss" and run.to_pandas()[CHAT].tolist() == [after]
    assert f"{before:.4f} before, {after:.4f} after" in Path(run.path, "adapter/README.md").read_text()
    curves = {axes.get_title("left"): axes.lines[0] for axes in overview(run).get_axes()}
    assert list(curves) == ["Training loss", "Held-out loss", "Loss on chat", "Loss on prose"]
    assert list(curves["Loss on chat"].get_xdata()) == [0, 2, 4]


def test_eval_gives_the_runs_own_losses_with_intervals(run, tiny):
    report = orc.evaluate(run)
    chat = report.scores[CHAT]
    assert chat.base.value == pytest.approx(plain.saved_loss(tiny(), ROWS), rel=1e-5)
    assert chat.tuned.value == pytest.approx(run.best.metrics[CHAT], rel=1e-5) != chat.base.value
    assert chat.change.low < chat.change.value < chat.change.high
    assert "eval_prose_loss is on 2 rows of eval.sets.prose" in repr(report)


def test_eval_says_when_a_sets_rows_are_gone_and_samples_the_others(copy):
    shutil.rmtree(Path(copy.path, "sets/prose"))
    report = orc.evaluate(copy, rows=2)
    assert "eval_prose_loss" not in report.scores and "eval.sets.prose are no longer in" in repr(report)
    assert f"{CHAT} is on 2 rows" in repr(report)


@pytest.mark.acceptance
def test_a_classifier_scores_a_set_as_text_and_not_by_its_labels(tiny, tmp_path):
    rows = [{"prompt": f"{number} sun", "completion": ("red", "blue")[number % 2]} for number in range(10)]
    settings = {"task": "classify", "eval.sets": {"chat": write_jsonl(tmp_path / "chat.jsonl", ROWS)}}
    run = finished_run(tiny(), tmp_path, settings, rows[:6], rows[6:], reads_files=True)
    expected = pytest.approx(plain.saved_loss(run.best.path, ROWS), rel=1e-5)
    assert run.best.metrics[CHAT] == expected and run.metric != CHAT
    assert orc.evaluate(run).scores[CHAT].tuned.value == expected


def test_a_set_that_decides_ranks_the_trials_and_gives_their_gaps(copy):
    first, trials = copy.best, Path(copy.path, "trials")
    shutil.copytree(trials / first.id, trials / "t002")
    table = pq.read_table(file := trials / "t002/eval-chat.parquet").to_pandas()
    table.assign(nll=table.nll - 0.5 * table.tokens).to_parquet(file)
    second = replace(first, id="t002", metrics=first.metrics | {CHAT: first.metrics[CHAT] - 0.5})
    both = replace(copy, trials=[first, second])
    assert both.ranked()[0].id == first.id and with_gaps(both).trials[1].gap.tied
    asked = replace(both, metric=CHAT, best=second)
    gap = with_gaps(asked).trials[0].gap
    assert asked.ranked()[0].id == "t002" and not gap.tied and gap.mean == pytest.approx(0.5)
