"""Searching, stopping and choosing, on made-up losses."""

import math
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import orchestrator as orc
from orchestrator.dataprep.cache import DataSummary
from orchestrator.driver.publish import publish_trial, publish_winner, summarize
from orchestrator.filenames import SETTINGS
from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.search import propose
from tests.support import tiny as tiny_data
from tests.support.finished import MADE_UP_SETTINGS
from workers.contract.checkpoint import WEIGHTS, Checkpoints
from workers.contract.plan import Plan
from workers.contract.protocol import WorkResult
from workers.storage import Folder

TPE = {"search": "tpe"}
RATES = {"train.lr": {"log": [1e-6, 1.0]}}


def spec_with(sweep, **train):
    return orc.load_spec(
        {
            "model": {"name": "org/m"},
            "data": {"train": "a.csv"},
            "train": {"epochs": 1} | train,
            "sweep": sweep,
        }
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


def test_tpe_comes_nearer_to_the_best_learning_rate_than_chance_does():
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
    before = explore(spec_with({"space": {"lora.r": [4]}, "search": "grid"}, lr=2e-4))
    wider = spec_with({"space": {"lora.r": [4, 8], "train.lr": [2e-4, 1e-3]}, "search": "grid"}, lr=2e-4)
    added = [tuple(trial.params.values()) for trial in explore(wider, earlier=before)[1:]]
    assert added == [(4, 1e-3), (8, 2e-4), (8, 1e-3)]  # the first trial had the spec's learning rate


def test_an_alpha_is_the_same_configuration_as_its_ratio():
    first = explore(spec_with({"search": "grid", "space": {"lora.alpha": [16]}}))
    by_ratio = spec_with({"search": "grid", "space": {"lora.alpha_ratio": [1, 2]}})
    assert [trial.params for trial in explore(by_ratio, earlier=first)[1:]] == [{"lora.alpha_ratio": 2}]


def play(stopper, journal, eval_losses, params=None):
    state = journal.record_suggestion(params or {})
    for steps in range(1, len(eval_losses) + 1):
        if state.status == "running":
            state = stopper.decide(state, WorkResult(history=history(*eval_losses[:steps])))
            journal.record_report(state)
    return state


@pytest.mark.parametrize(("scheduler", "expected"), [("asha", ("stopped", 1)), ("none", ("finished", 4))])
def test_asha_stops_a_trial_that_is_behind_and_remembers_its_rungs_after_a_restart(
    tmp_path, scheduler, expected
):
    spec, folder = spec_with({"space": RATES, "scheduler": scheduler}, max_steps=4), Folder(str(tmp_path))
    journal = Journal(folder)
    assert play(EarlyStopper(Plan(spec, 100, 1), journal), journal, [2, 1.5, 1.2, 1]).status == "finished"

    journal = Journal(folder)
    stopper = EarlyStopper(Plan(spec, 100, 1), journal)
    behind = play(stopper, journal, [3, 2, 1, 0.5])
    assert (behind.status, len(behind.history)) == expected
    assert play(stopper, journal, [1, 0.9, 0.8, 0.7]).status == "finished"
    assert Journal(folder).trials == journal.trials


@pytest.mark.parametrize("seed", range(20))
def test_every_decision_is_that_of_tunes_asha(tmp_path, seed):
    chance = random.Random(seed)
    stopper = EarlyStopper(
        Plan(spec_with({"space": RATES}, max_steps=4), 100, 1), Journal(Folder(str(tmp_path)))
    )
    asha = ASHAScheduler("step", "eval_loss", "min", max_t=4, grace_period=1, reduction_factor=2)
    # Twentieths give exact ties, and medians that depend on how they are rounded.
    losses = {str(trial): [chance.randrange(1, 20) / 20 for _ in range(2)] for trial in range(25)}
    decisions = set()
    for id_, (first, second) in losses.items():
        asha.on_trial_add(None, trial := SimpleNamespace(trial_id=id_))
        for curve in ([first], [first], [first, min(first, second)]):  # a repeat must not count twice
            ours = stopper.decide(TrialState(id_, {}), WorkResult(history=history(*curve)))
            theirs = asha.on_trial_result(None, trial, history(*curve)[-1])
            assert ours.status == {"STOP": "stopped", "CONTINUE": "running"}[theirs]
            decisions.add(theirs)
    assert decisions == {"STOP", "CONTINUE"}


def test_the_first_rung_never_sets_one_rank_against_another(tmp_path):
    journal = Journal(Folder(str(tmp_path)))
    stopper = EarlyStopper(Plan(spec_with(TPE, max_steps=4), 100, 1), journal)

    def steps(rank, *eval_losses):
        return len(play(stopper, journal, eval_losses, {"lora.r": rank}).history)

    assert steps(4, 2, 1.5, 1.2, 1) == 4
    assert steps(64, 3, 1.4, 1, 0.5) == 4  # behind at first, and the best in the end
    assert steps(4, 3, 1.4, 1, 0.5) == 1  # the same curve, but behind its own rank
    assert steps(16, 3, 2, 1, 0.5) == 2  # the second rung compares all ranks


def run_through(job, stopper, journal, params, loss_at):
    """Plays a trial whose loss is a function of the fraction of its steps that is done."""
    state = journal.record_suggestion(params)
    schedule = state.schedule_in(job)
    steps = [{"step": step, "loss": 1.0} for step in range(1, schedule.steps + 1)]
    for stop in schedule.stops:
        if state.status == "running":
            steps[stop - 1]["eval_loss"] = loss_at(stop / schedule.steps)
            state = stopper.decide(state, WorkResult(history=steps[:stop]))
    return state.status, len(state.history)


def test_trials_of_different_lengths_are_compared_at_equal_progress(tmp_path):
    journal = Journal(Folder(str(tmp_path)))
    stopper = EarlyStopper(job := Plan(spec_with(TPE), 160, 1), journal)
    assert run_through(job, stopper, journal, {"train.batch_size": 20}, lambda done: 2 - done) == (
        "finished",
        8,
    )
    # At equal steps, both of these would be far behind.
    assert run_through(job, stopper, journal, {"train.batch_size": 2}, lambda done: 1.9 - done) == (
        "finished",
        80,
    )
    assert run_through(job, stopper, journal, {"train.epochs": 4}, lambda done: 2.1 - done) == ("stopped", 10)


def test_with_the_users_own_evaluations_only_equal_progress_is_compared(tmp_path):
    journal = Journal(Folder(str(tmp_path)))
    stopper = EarlyStopper(job := Plan(spec_with(TPE, eval_every=9), 100, 1), journal)
    for steps, offset, status in ((20, 0, "finished"), (36, 0, "finished"), (72, 0.1, "stopped")):
        found, _ = run_through(
            job, stopper, journal, {"train.max_steps": steps}, lambda s, o=offset: 2 - s + o
        )
        assert found == status  # the first is compared at 45%, and the others at 25%


def test_a_task_metric_ranks_stops_and_selects_with_the_loss_breaking_ties(tmp_path):
    spec = orc.load_spec(
        spec_with(TPE, max_steps=4), {"eval.metrics": ["exact_match"], "sweep.metric": "exact_match"}
    )
    folder = Folder(str(tmp_path))
    journal = Journal(folder)
    stopper = EarlyStopper(Plan(spec, 100, 1), journal)
    for losses, matches in (
        ([1, 1, 1, 1], [0.2, 0.5, 0.6, 0.4]),
        ([0.1] * 4, [0.1] * 4),
        ([3, 2, 0.9, 0.5], [0.3, 0.6, 0.6, 0.5]),
    ):
        state = journal.record_suggestion({})
        steps = [
            record | {"exact_match": match} for record, match in zip(history(*losses), matches, strict=True)
        ]
        while state.status == "running":
            state = stopper.decide(state, WorkResult(history=steps[: len(state.history) + 1]))
            journal.record_report(state)
    result = summarize(folder, spec, DataSummary(2, 1, 1, {}, {}, 0), journal)
    assert [(t.id, t.status) for t in result.ranked()] == [
        ("t003", "finished"),
        ("t001", "finished"),
        ("t002", "stopped"),
    ]
    assert (result.best.eval_loss, result.best.metrics) == (0.9, {"exact_match": 0.6})


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ({}, ["lora.r", "lora.alpha", "train.lr"]),
        ({"sweep.search": "grid"}, ["lora.r", "lora.alpha", "train.lr"]),
        ({"lora.alpha_ratio": 2}, ["lora.r", "train.lr"]),
        ({"lora": None}, ["train.lr"]),
    ],
)
def test_the_default_space_suits_the_job(overrides, keys):
    spec = orc.load_spec({"model": {"name": "org/m"}, "data": {"train": "a.csv"}, "sweep": TPE}, overrides)
    assert list(propose(spec, [])) == keys
    assert (max(trial.params["train.lr"] for trial in explore(spec)) > 3e-4) == bool(spec.lora)


def test_tunes_own_domains_are_a_space_too():
    space = {"lora.r": tune.choice([4, 8]), "train.lr": tune.loguniform(1e-4, 1e-2)}
    space |= {"train.batch_size": tune.randint(1, 5), "lora.dropout": tune.uniform(0, 0.5)}
    assert spec_with({"space": space | {"lora.alpha": tune.grid_search([1, 2])}}).sweep.model_dump()[
        "space"
    ] == {
        "lora.r": [4, 8],
        "train.lr": {"log": [1e-4, 1e-2]},
        "train.batch_size": {"int": [1, 4]},
        "lora.dropout": {"uniform": [0, 0.5]},
        "lora.alpha": [1, 2],
    }
    with pytest.raises(orc.InputError, match="only choice"):
        spec_with({"space": {"train.lr": tune.quniform(0.1, 1, 0.1)}})


@pytest.mark.parametrize(
    ("select", "winner", "loss", "step"), [("best", "t002", 0.5, 1), ("last", "t003", 0.6, 2)]
)
def test_the_winner_has_the_best_kept_score_and_the_weights_that_earned_it(
    tmp_path, select, winner, loss, step
):
    spec = spec_with({"space": RATES, "scheduler": "none"}, max_steps=2, select=select)
    folder = Folder(str(tmp_path))
    journal = Journal(folder)
    stopper = EarlyStopper(Plan(spec, 100, 1), journal)
    for eval_losses in ([None], [0.5, 0.9], [0.7, 0.6], [0.1, None]):
        state = play(stopper, journal, eval_losses)
        for done in (1, 2):
            with Checkpoints(folder / "trials" / state.id).writing(history(*[0] * done), None, 1) as stage:
                (stage / WEIGHTS).mkdir()
                (stage / WEIGHTS / "origin").write_text(f"{state.id} step {done}")
        publish_trial(folder, spec, tiny_data.tokenizer(), state)

    result = summarize(folder, spec, DataSummary(2, 1, 1, {}, {}, 0), journal)
    folder.write_json(SETTINGS, MADE_UP_SETTINGS)
    publish_winner(folder, spec, replace(result, status="finished"))
    assert [trial.status for trial in result.trials] == ["diverged", "finished", "finished", "diverged"]
    assert (result.best.id, result.best.eval_loss) == (winner, loss)
    assert Path(folder.file("adapter/origin")).read_text() == f"{winner} step {step}"
