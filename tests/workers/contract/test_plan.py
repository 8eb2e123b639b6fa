"""The rates, lengths and evaluations that a spec and the size of its data come to."""

import math

import pytest

import orchestrator as orc
from workers.contract.plan import Plan


def plan(rows=640, eval_rows=128, hidden_size=0, **settings):
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    spec = orc.load_spec({"model": {"name": "org/m"}, "data": {"train": "a.csv"}}, overrides)
    return Plan(spec, rows, eval_rows, hidden_size)


def rates(schedule, steps=None):
    return [schedule.lr(step) for step in range(1, (steps or schedule.steps) + 1)]


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "linear", "stable_steps": 2}, [1, 1, 1, 0.5]),
        ({"schedule": "linear", "decay_steps": 10}, [1, 0.9, 0.8, 0.7]),
        ({"schedule": "linear", "decay_steps": 2}, [1, 0.5, 0.5, 0.5]),
    ],
)
def test_the_learning_rate_warms_up_and_then_follows_the_schedule(train, expected):
    schedule = plan(train={"lr": 1, "max_steps": 6, "warmup_steps": 2} | train).schedule()
    assert rates(schedule) == pytest.approx([0.5, 1, *expected], abs=1e-6)


@pytest.mark.parametrize(
    ("train", "eval_rows", "stops"),
    [
        ({"epochs": 1}, 2, [2, 4, 6, 7]),
        ({"epochs": 1}, 12, [4, 7]),
        ({"epochs": 1, "eval_every": None}, 12, [2, 4, 6, 7]),
        ({"epochs": 0.25}, 2, [1, 2]),
        ({"epochs": 2, "eval_every": "epoch"}, 900, [7, 14]),
        ({"epochs": 9, "max_steps": 10, "eval_every": 4}, 900, [4, 8, 10]),
    ],
)
def test_a_trial_is_evaluated_a_few_times_and_at_its_end(train, eval_rows, stops):
    assert plan(100, eval_rows, train=train).schedule().stops == stops


@pytest.mark.parametrize(("rows", "epochs"), [(48, 8), (320, 8), (2000, 2.5), (8000, 2), (10**6, 1)])
def test_the_longest_run_follows_the_size_of_the_data(rows, epochs):
    assert plan(rows).steps == math.ceil(epochs * rows / 16)


@pytest.mark.parametrize("total", [100, 200, 400, 512, 800, 2000, 4000, 50_000, 10**6])
def test_the_default_hold_out_is_a_fifth_of_the_rows_computed_at_most(total):
    held_out = round(plan().spec.data.held_out_fraction(total) * total)
    assert held_out == {100: 25, 200: 50, 400: 100, 4000: 200, 50_000: 1000, 10**6: 1000}.get(total, 128)
    job = plan(total - held_out, held_out)
    evaluated = (1 + len(job.schedule().stops)) * held_out
    assert evaluated <= 0.25 * job.max_epochs * job.train_rows


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_rows": 0},
        {"train__schedule": "cosine"},
        {"train__stable_steps": 5},
        {"sweep": {"search": "tpe"}},
        {"sweep": {"scheduler": "asha"}},
        {"sweep": {"space": {"lora.r": [4, 8]}}},
    ],
    ids=str,
)
def test_where_scores_cannot_decide_the_length_it_is_three_epochs_or_the_longest(settings):
    assert not plan(**settings).schedule().is_flexible
    assert (plan(640, **settings).steps, plan(rows=8000, **settings).steps) == (120, 1000)


@pytest.mark.parametrize("sweep", [None, {}])
def test_a_given_rate_and_length_are_obeyed(sweep):
    given = plan(train={"lr": 0.0123, "epochs": 20}, sweep=sweep, hidden_size=8192)
    assert (given.schedule().peak_lr, given.schedule().steps, given.is_adaptive) == (0.0123, 800, False)


def test_the_prior_is_among_the_best_published_rates_for_large_models():
    """Thinking Machines' sweep of 780 steps has 3e-4 or 1e-3 best at 8B, and 3e-4 at 70B."""
    job = {"rows": 99_840, "train": {"batch_size": 128, "epochs": 1}}
    assert 3e-4 <= plan(**job, hidden_size=4096).lr <= 6e-4
    assert 2e-4 <= plan(**job, hidden_size=8192).lr <= 4e-4


def test_the_prior_follows_the_kind_of_tuning():
    usual = plan(160).lr
    assert usual == 1e-3 > plan(10**5).lr > plan(10**6).lr
    assert plan(160, lora=None).lr == usual / 10
    assert plan(160, lora={"r": 64, "alpha_ratio": 2}).lr == plan(160, lora={"variant": "rslora"}).lr == 5e-4
    assert plan(160, lora={"alpha": 8}).lr == usual
    assert plan(160, lora={"modules_to_save": ["lm_head"]}).lr == 2e-4
    assert plan(160, task="dpo").lr == 5e-5


@pytest.mark.parametrize("step", [1, 4, 10, 11, 96, 207])
def test_an_early_decay_keeps_the_rates_so_far_and_can_be_written_as_a_spec(step):
    whole = plan().schedule()
    early = whole.decaying_after(step)
    assert rates(early, step) == pytest.approx(rates(whole, step), rel=1e-12)
    assert early.steps == early.stops[-1] == step + math.ceil(step / 2) < whole.steps
    assert early.lr(early.steps) == pytest.approx(early.lr(step) / math.ceil(step / 2))
    for last in (step, early.steps):
        assert rates(plan(**early.settings(last)).schedule()) == rates(early, last)
