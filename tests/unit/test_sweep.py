"""Searching, stopping and choosing, on made-up losses."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.publish import publish_trial, publish_winner, summarize
from orchestrator.results import DataSummary
from orchestrator.sweep.journal import Journal, TrialState
from orchestrator.sweep.search import propose
from orchestrator.sweep.tuner import Referee
from tests.support import tiny as tiny_data
from workers.checkpoint import WEIGHTS, Checkpoints
from workers.protocol import Outcome
from workers.storage import Folder

RATES = {"train.lr": {"log": [1e-6, 1.0]}}


def spec_with(sweep, **train):
    return orc.load_spec(
        {"model": {"name": "org/m"}, "data": {"train": "a.csv"}, "train": train, "sweep": sweep}
    )


def history(*eval_losses):
    return [{"step": step, "loss": 1.0, "eval_loss": loss} for step, loss in enumerate(eval_losses, 1)]


def explore(spec, score=lambda params: 1.0, earlier=()):
    trials = list(earlier)
    while (params := propose(spec, trials)) is not None:
        trials.append(TrialState(str(len(trials)), params, "finished", history(score(params))))
    return trials


@pytest.mark.parametrize("search", ["grid", "random", "tpe"])
def test_a_finite_space_is_covered_without_repeats(search):
    space = {"lora.r": [4, 8, 16], "lora.alpha": {"int": [1, 3]}}
    trials = explore(spec_with({"space": space, "search": search, "trials": 50}))
    assert sorted(tuple(t.params.values()) for t in trials) == [(r, a) for r in (4, 8, 16) for a in (1, 2, 3)]


def test_tpe_comes_nearer_to_the_best_rate_than_chance_does():
    def distance(params):
        return abs(math.log10(params["train.lr"]) + 4)

    late = {}
    for search in ("tpe", "random"):
        trials = explore(spec_with({"space": RATES, "search": search, "trials": 30}), distance)
        assert all(1e-6 <= trial.params["train.lr"] <= 1 for trial in trials)
        late[search] = sorted(distance(trial.params) for trial in trials[15:])[7]
    assert late["tpe"] < late["random"] * 2 / 3


def test_the_first_trials_of_a_small_sweep_are_spread_over_the_space():
    trials = explore(spec_with({"space": RATES | {"lora.r": [4, 16, 64]}, "trials": 3}))
    assert sorted(trial.params["lora.r"] for trial in trials) == [4, 16, 64]
    assert sorted(trial.params["train.lr"] for trial in trials) == [1e-5, 1e-3, 1e-1]


@pytest.mark.parametrize("search", ["random", "tpe"])
def test_a_restarted_search_suggests_what_an_unbroken_one_would(search):
    spec = spec_with({"space": RATES, "search": search, "trials": 6})
    unbroken = explore(spec, lambda params: params["train.lr"])
    assert explore(spec, lambda params: params["train.lr"], unbroken[:4]) == unbroken


def test_widening_the_space_adds_only_what_is_new():
    before = explore(spec_with({"space": {"lora.r": [4]}, "search": "grid"}))
    wider = spec_with({"space": {"lora.r": [4, 8], "train.lr": [2e-4, 1e-3]}, "search": "grid"})
    added = [tuple(trial.params.values()) for trial in explore(wider, earlier=before)[1:]]
    assert added == [(4, 1e-3), (8, 2e-4), (8, 1e-3)]  # the first trial had the default rate


def play(referee, journal, eval_losses):
    state = journal.record_suggestion({})
    for steps in range(1, len(eval_losses) + 1):
        if state.status == "running":
            state = referee.judge(state, Outcome(history=history(*eval_losses[:steps])))
            journal.record_report(state)
    return state


@pytest.mark.parametrize(("scheduler", "fate"), [("asha", ("stopped", 1)), ("none", ("finished", 4))])
def test_asha_stops_a_trial_that_is_behind_and_remembers_its_rungs_after_a_restart(tmp_path, scheduler, fate):
    spec, folder = spec_with({"space": RATES, "scheduler": scheduler}, max_steps=4), Folder(str(tmp_path))
    journal = Journal(folder)
    assert play(Referee(spec, 100, journal), journal, [2, 1.5, 1.2, 1]).status == "finished"

    journal = Journal(folder)
    referee = Referee(spec, 100, journal)
    behind = play(referee, journal, [3, 2, 1, 0.5])
    assert (behind.status, len(behind.history)) == fate
    assert play(referee, journal, [1, 0.9, 0.8, 0.7]).status == "finished"
    assert Journal(folder).trials == journal.trials


@pytest.mark.parametrize(
    ("select", "winner", "loss", "step"), [("best", "t002", 0.5, 1), ("last", "t003", 0.6, 2)]
)
def test_the_winner_has_the_best_kept_score_and_the_weights_that_earned_it(
    tmp_path, select, winner, loss, step
):
    spec = spec_with({"space": RATES, "scheduler": "none"}, max_steps=2, select=select)
    folder = Folder(str(tmp_path))
    journal = Journal(folder)
    referee = Referee(spec, 100, journal)
    for eval_losses in ([None], [0.5, 0.9], [0.7, 0.6], [0.1, None]):
        state = play(referee, journal, eval_losses)
        for done in (1, 2):
            with Checkpoints(folder / "trials" / state.id).writing(history(*[0] * done), None, 1) as stage:
                (stage / WEIGHTS).mkdir()
                (stage / WEIGHTS / "origin").write_text(f"{state.id} step {done}")
        publish_trial(folder, spec, tiny_data.tokenizer(), state)

    result = summarize(folder, spec, DataSummary(2, 1, 1, {}, {}, 0), journal, {})
    publish_winner(folder, spec, replace(result, status="finished"))
    assert [trial.status for trial in result.trials] == ["diverged", "finished", "finished", "diverged"]
    assert (result.best.id, result.best.eval_loss) == (winner, loss)
    assert Path(folder.file("adapter/origin")).read_text() == f"{winner} step {step}"
