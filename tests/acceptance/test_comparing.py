"""`compare` on real runs of the quickstart."""

from pathlib import Path

import pytest

import orchestrator as orc

pytestmark = pytest.mark.timeout(3600)

QUICKSTART = Path(__file__).parents[2] / "configs/quickstart.yaml"


def test_a_run_is_tied_with_itself_and_beats_a_short_one(tmp_path):
    settings = {"output": tmp_path, "sweep": None, "eval.samples": 0}
    with orc.session() as session:
        good, short = (
            session.run(orc.load_spec(QUICKSTART, settings | {"train.max_steps": steps})) for steps in (18, 2)
        )
    same, different = orc.compare_runs(good, good), orc.compare_runs(short, good)
    print(same, different, sep="\n\n")
    assert same.verdict.result == "tied" and not same.changes.rows
    assert different.verdict.result == "b" and different.settings["steps"] == {"a": 2, "b": 18}
    assert different.scores["eval_loss"].b.value == pytest.approx(good.best.eval_loss, rel=1e-4)
