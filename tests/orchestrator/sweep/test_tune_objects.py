"""Ray Tune's own searchers, schedulers and callbacks, on made-up losses."""

import csv
import math
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback
from ray.tune.schedulers import (
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    ResourceChangingScheduler,
)
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater
from ray.tune.search.optuna import OptunaSearch

import orchestrator as orc
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.journal import Journal
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.tune_objects import TuneObjects
from orchestrator.sweep.tune_objects.relay import Relay
from orchestrator.sweep.tuner import SweepRun, _JournalSearcher
from tests.support.tune_objects import Events, Listed, StopsSlowRates
from workers.contract.plan import Plan
from workers.contract.protocol import WorkResult
from workers.storage import Folder

RATES = {"train.lr": {"log": [1e-6, 1.0]}}
STEPS = 8


def eval_loss(lr, step):
    return None if lr == 1 else abs(math.log10(lr) + 4) + 1 / step


def tree(folder, **sweep):
    return {
        "name": "job",
        "output": str(folder),
        "model": {"name": "org/m"},
        "data": {"train": "a.csv"},
        "train": {"max_steps": STEPS},
        "eval": {"metrics": ["exact_match"]},
        "sweep": sweep,
    }


def sweep(folder, search_alg=None, scheduler=None, callbacks=None, segments=math.inf, said=None, **keys):
    """Runs a sweep's decisions for so many segments, one trial at a time, and returns its trials."""
    objects = TuneObjects.checked(search_alg, scheduler, callbacks)
    spec = objects.set_up(orc.load_spec(tree(folder, **keys), objects.spec_keys))
    run, plan = Folder(str(folder / "job")), Plan(spec, 100, 1, 64)
    if refusal := objects.refusal(spec, run):
        raise refusal
    start_run(run, spec, None, {})
    journal, budget = Journal(run), SimpleNamespace(is_up=False)
    relay = Relay(objects, plan, journal, run, ([] if said is None else said).append)
    parts = plan, journal, EarlyStopper(plan, journal), SimpleNamespace(working=1), budget
    running = SweepRun(*parts, lambda state: state, lambda state: None, lambda state: [], relay)
    with relay:
        while segments and (state := _JournalSearcher(running)._next_trial()):
            relay.start(state)
            stop = next(stop for stop in state.schedule.stops if stop > len(state.history))
            history = [{"step": step, "loss": 1.0, "seconds": 20.0} for step in range(1, stop + 1)]
            loss = eval_loss(state.schedule.peak_lr, stop)
            history[-1] |= {"eval_loss": loss, "exact_match": loss}
            running.record(state, WorkResult(history=history))
            segments -= 1
    return list(journal.trials.values())


def course(trials):
    return [(trial.params["train.lr"], trial.status, len(trial.history)) for trial in trials]


def late_distance(trials):
    return np.median([abs(math.log10(trial.params["train.lr"]) + 4) for trial in trials[-6:]])


def seeded(**options):
    return OptunaSearch(sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=4), **options)


def test_a_searcher_gets_the_specs_space_metric_and_mode(tmp_path):
    trials = sweep(tmp_path, seeded(points_to_evaluate=[{"train.lr": 1e-3}]), space=RATES, trials=16)
    assert trials[0].params == {"train.lr": 1e-3} and len(trials) == 16
    assert {trial.status for trial in trials} == {"finished"}  # as in Tune, no scheduler stops nothing
    assert late_distance(trials) < 0.7


@pytest.mark.parametrize("own", [{"metric": "exact_match"}, {"metric": "eval_loss", "mode": "max"}])
def test_a_searchers_own_metric_or_mode_goes_before_the_specs(tmp_path, own):
    said = []
    assert late_distance(sweep(tmp_path, seeded(**own), said=said, space=RATES, trials=16)) > 2
    assert any("The winner is chosen by sweep.metric" in line for line in said) == ("mode" not in own)


@pytest.mark.parametrize(
    "space",
    [
        {"train.lr": tune.loguniform(1e-6, 1)},
        {"train": {"lr": tune.loguniform(1e-6, 1)}},
        lambda trial: {"train.lr": trial.suggest_float("train.lr", 1e-6, 1, log=True)},
    ],
)
def test_a_searcher_with_its_own_space_still_minimises_the_loss(tmp_path, space):
    trials = sweep(tmp_path, ConcurrencyLimiter(seeded(space=space), 2), trials=16)
    assert list(trials[0].params) == ["train.lr"] and late_distance(trials) < 0.7
    assert orc.load_spec(tmp_path / "job/spec.yaml").sweep.space == {}


def test_a_point_that_names_some_keys_takes_the_rest_from_the_spec(tmp_path):
    (trial,) = sweep(tmp_path, OptunaSearch(points_to_evaluate=[{"train.lr": 1e-3}]), trials=1)
    lora = orc.load_spec(tree(tmp_path)).lora
    assert trial.params == {"lora.r": lora.r, "lora.alpha": lora.effective_alpha, "train.lr": 1e-3}


def test_a_repeat_gets_the_known_result_and_a_diverged_trial_is_an_error(tmp_path):
    searcher = Listed({"train.lr": 1e-4}, {"train.lr": np.float64(1e-4)}, {"train.lr": 1.0})
    events = Events()
    trials = sweep(tmp_path, searcher, callbacks=[events])
    assert [trial.status for trial in trials] == ["finished", "diverged"]
    assert searcher.completed == [("t001", 1 / 8, False), ("t002", 1 / 8, False), ("t002_2", None, True)]
    assert events.events == ["start t001", "complete t001", "start t002", "error t002", "end of 2"]


def test_a_finite_space_ends_before_the_limit(tmp_path):
    trials = sweep(tmp_path, OptunaSearch(), space={"train.lr": [1e-4, 1e-3]}, trials=9)
    assert sorted(course(trials)) == [(1e-4, "finished", 8), (1e-3, "finished", 8)]


def test_the_median_rule_stops_trials_by_their_training_time(tmp_path):
    space = {"train.lr": [1e-4, 1e-3, 1e-2, 1e-1, 2e-4]}
    trials = sweep(tmp_path, scheduler=MedianStoppingRule(), search="grid", space=space)
    # Its grace period of 60 seconds ends between the first evaluation and the second.
    assert [len(trial.history) for trial in trials] == [8, 8, 8, 4, 8] and trials[3].status == "stopped"


def objects():
    return seeded(points_to_evaluate=[{"train.lr": 1e-3}]), ASHAScheduler(max_t=4, reduction_factor=2)


@pytest.mark.parametrize("same_objects", [False, True])
def test_a_sweep_that_is_interrupted_again_and_again_ends_as_a_whole_one(tmp_path, same_objects):
    whole = course(sweep(tmp_path / "whole", *objects(), space=RATES, trials=8))
    assert {status for _, status, _ in whole} == {"finished", "stopped"}
    kept, events = objects(), Events()
    for _ in range(9):
        given = kept if same_objects else objects()
        trials = sweep(tmp_path, *given, [events], segments=3, space=RATES, trials=8)
    assert course(trials) == whole
    seen = [(result["trial_id"], result["step"]) for result in events.results]
    assert seen == [(trial.id, step) for trial in trials for step in range(2, len(trial.history) + 1, 2)]


def test_a_new_unseeded_searcher_learns_the_earlier_results_and_keeps_its_new_point(tmp_path):
    old, new = {"train.lr": 1e-3}, {"train.lr": 5e-5}
    sweep(tmp_path, OptunaSearch(points_to_evaluate=[old]), space=RATES, trials=3)
    searcher = OptunaSearch(points_to_evaluate=[old, new])
    trials = sweep(tmp_path, searcher, space=RATES, trials=5)
    assert [trial.params for trial in trials].count(old) == 1 and trials[3].params == new
    known = {(told.params["train.lr"], told.value) for told in searcher._ot_study.trials}
    assert known == {(trial.params["train.lr"], trial.history[-1]["eval_loss"]) for trial in trials}


def test_a_searcher_that_cannot_be_told_of_earlier_trials_says_so(tmp_path):
    sweep(tmp_path, Listed({"train.lr": 1e-4}), trials=1)
    trials = sweep(tmp_path, Listed({"train.lr": 1e-3}), said=(said := []), trials=2)
    assert len(trials) == 2 and "it has no add_evaluated_point" in said[0]


def test_tunes_loggers_write_to_the_run_folder_and_a_callbacks_prints_are_shown(tmp_path):
    events, said = Events(), []
    callbacks = [CSVLoggerCallback(), JsonLoggerCallback(), TBXLoggerCallback(), events]
    sweep(
        tmp_path,
        None,
        StopsSlowRates(),
        callbacks,
        said=said,
        search="grid",
        space={"train.lr": [1e-4, 1e-2]},
    )
    with (tmp_path / "job/tune/t002/progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["eval_loss"]) for row in rows] == [2 + 1 / step for step in (2, 4, 6, 8)]
    assert list((tmp_path / "job/tune/t001").glob("events.out.*")) and said[0] == "t001 is at step 2"
    assert [result["done"] for result in events.results] == [True, False, False, False, True]
    last = events.results[-1]
    assert (last["config"], last["training_iteration"], last["time_total_s"]) == ({"train.lr": 1e-2}, 4, 160)


def test_callbacks_see_each_trial_of_the_default_search_start_and_end_once(tmp_path):
    trials = sweep(tmp_path, callbacks=[events := Events()])
    assert any(trial.pause_at for trial in trials)
    wanted = [f"{event} {trial.id}" for trial in trials for event in ("start", "complete")]
    assert sorted(events.events[:-1]) == sorted(wanted)


@pytest.mark.parametrize(
    ("argument", "make", "message"),
    [
        (
            "scheduler",
            lambda: PopulationBasedTraining(hyperparam_mutations={"a": [1]}),
            "checkpoint while it",
        ),
        ("scheduler", HyperBandScheduler, "Tune's own checkpoints"),
        ("scheduler", ResourceChangingScheduler, "resizes trials"),
        ("scheduler", lambda: MedianStoppingRule(hard_stop=False), "hard_stop=False"),
        ("scheduler", lambda: ASHAScheduler(time_attr="global_step"), "Use one of training_iteration, step"),
        ("scheduler", lambda: ASHAScheduler(metric="acc", mode="max"), "Use one of eval_loss, exact_match"),
        ("scheduler", lambda: ASHAScheduler, r"is a class. Pass an object"),
        ("search_alg", lambda: "optuna", "is no Searcher of Ray Tune"),
        ("search_alg", BasicVariantGenerator, "set sweep.search to random or grid"),
        ("search_alg", lambda: ConcurrencyLimiter(Repeater(OptunaSearch(), 2), 2), "train.seed"),
        (
            "search_alg",
            lambda: OptunaSearch(points_to_evaluate=[{"lr": 1e-3}]),
            "lr: 0.001, which is outside",
        ),
        ("search_alg", lambda: OptunaSearch(points_to_evaluate=[{"train.lr": 9}]), "outside sweep.space"),
        ("callbacks", lambda: [print], "is no Callback of Ray Tune"),
    ],
)
def test_an_object_that_cannot_work_is_refused_before_anything_is_written(tmp_path, argument, make, message):
    with pytest.raises(orc.InputError, match=f"^{argument}: .*{message}"):
        orc.run(tree(tmp_path), **{argument: make()})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "message"),
    [({"lr": 1e-3}, "lr cannot be searched"), ({"lora.r": 0}, "lora.r"), ({}, "the spec's keys")],
)
def test_a_suggestion_that_is_no_spec_is_refused_and_not_recorded(tmp_path, config, message):
    with pytest.raises(orc.InputError, match=f"search_alg: Listed suggested .*{message}"):
        sweep(tmp_path, Listed(config))
    assert not Journal(Folder(str(tmp_path / "job"))).trials


def test_an_object_serves_one_run_and_one_space(tmp_path):
    sweep(tmp_path, searcher := OptunaSearch(), space=RATES, trials=1)
    with pytest.raises(orc.InputError, match="has another run's results"):
        sweep(tmp_path / "other", searcher, space=RATES, trials=1)
    with pytest.raises(orc.InputError, match="set up for another space"):
        sweep(tmp_path, searcher, trials=2)


@pytest.mark.acceptance
def test_tune_itself_tries_and_stops_the_same_trials(cluster, tmp_path):
    class Curve(tune.Trainable):
        def step(self):
            lr, step = self.config["train.lr"], 2 * (self.iteration + 1)
            return {"eval_loss": abs(math.log10(lr) + 4) + 1 / step, "step": step}

    searcher, scheduler = objects()
    search = {
        "search_alg": searcher,
        "scheduler": scheduler,
        "max_concurrent_trials": 1,
        "reuse_actors": True,
    }
    Curve.reset_config = lambda self, config: True
    results = tune.Tuner(
        Curve,
        param_space={"train.lr": tune.loguniform(1e-6, 1.0)},
        tune_config=tune.TuneConfig(metric="eval_loss", mode="min", num_samples=4, **search),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
        ),
    ).fit()
    theirs = [(result.config["train.lr"], result.metrics["step"]) for result in results]
    ours = sweep(tmp_path, *objects(), space=RATES, trials=4)
    assert [(lr, steps) for lr, _, steps in course(ours)] == theirs
    assert len({steps for _, steps in theirs}) > 1
