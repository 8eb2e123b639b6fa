"""The default run and the default search, on made-up curves."""

import math
import random
from dataclasses import replace

import pytest

import orchestrator as orc
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.time_budget import TimeBudget
from orchestrator.sweep.early_stopping import EarlyStopper
from orchestrator.sweep.findings import findings
from orchestrator.sweep.planner import least_work, max_trials, most_work, next_trials, steps_left
from orchestrator.sweep.race import shared_start
from workers.contract.plan import Plan
from workers.contract.protocol import WorkResult
from workers.storage import Folder


def job_with(rows=640, eval_rows=128, **sections):
    spec = orc.load_spec({"model": {"name": "org/m"}, "data": {"train": "a.csv"}, "sweep": {}} | sections)
    return Plan(spec, rows, eval_rows)


def learning(best_lr=1e-3, overfits_after=math.inf):
    def scores(params, step):
        off = math.log2(params.get("train.lr", best_lr) / best_lr) ** 2
        loss = 3 / math.sqrt(step) + max(0, step - overfits_after) / 100 + 0.2 / params.get("lora.r", 16)
        return {"eval_loss": None if off > 40 else loss * (1 + off / 20)}

    return scores


def flat(params, step):
    return {"eval_loss": 2 + math.log2(params.get("train.lr", 1e-3) / 1e-3) ** 2 / 20 + 1 / step}


class Player:
    """Does the tuner's part: a segment at a time, for one of the running trials."""

    def __init__(self, folder, job, scores, groups=1, seed=0):
        self.job, self.scores, self.groups, self.chance = job, scores, groups, random.Random(seed)
        self.journal = Journal(Folder(str(folder)))
        self.stopper = EarlyStopper(job, self.journal)
        self.busy, self.taken_over = [], []

    @property
    def trials(self):
        return list(self.journal.trials.values())

    def play(self, segments=10**6, out_of_time=False):
        self.out_of_time = out_of_time
        for _ in range(segments):
            if not (running := self.fill(out_of_time)):
                break
            self.busy.append(len(running))
            state = self.chance.choice(running)
            stop = next(stop for stop in state.schedule.stops if stop > len(state.history))
            steps = [{"step": step, "loss": 2.0} for step in range(len(state.history) + 1, stop + 1)]
            steps[-1] |= self.scores(state.params, stop)
            result = WorkResult(history=state.history + steps)
            self.journal.record_report(self.stopper.decide(state, result, out_of_time))
        return self

    def fill(self, out_of_time):
        while len(running := [trial for trial in self.trials if trial.status == "running"]) < self.groups:
            if not (wanted := next_trials(self.job, self.trials, out_of_time, self.groups)):
                break
            if wanted[0].id:
                self.journal.record_reopening(wanted[0])
            else:
                new = self.journal.record_suggestion(wanted[0].params, wanted[0].schedule, wanted[0].pause_at)
                self.take_over(new)
        return running

    def take_over(self, new):
        earlier, steps = shared_start(self.trials, new) or (None, 0)
        if earlier and earlier.kept_step(self.job.spec) == steps:  # the one checkpoint that is always there
            self.taken_over += earlier.history[:steps]
            self.journal.record_report(self.stopper.decide(new, WorkResult(history=earlier.history[:steps])))

    @property
    def winner(self):
        sound = [trial for trial in self.trials if trial.status in ("finished", "stopped")]
        return min(sound, key=lambda trial: trial.cost(self.job.spec))

    @property
    def steps(self):
        return sum(len(trial.history) for trial in self.trials) - len(self.taken_over)

    @property
    def evaluations(self):
        evaluations = 1 + sum("eval_loss" in record for trial in self.trials for record in trial.history)
        return evaluations - sum("eval_loss" in record for record in self.taken_over)

    @property
    def epochs(self):
        return self.steps / self.job.epoch_steps + self.evaluations * self.job.eval_rows / self.job.train_rows

    @property
    def said(self):
        return " ".join(findings(self.job, self.trials, self.winner, self.out_of_time))


def test_a_plain_run_goes_on_while_it_improves_and_decays_once_it_does_not(tmp_path):
    job = job_with(sweep=None)
    improving, stalled = (Player(tmp_path / s.__name__, job, s).play() for s in (learning(), flat))
    assert improving.steps == most_work(job, job).steps == 313 and "most that" in improving.said
    assert stalled.steps == least_work(job, job).steps == 144 and "stopped improving" in stalled.said
    assert "more steps would probably help" in improving.said and "probably not help" in stalled.said
    assert stalled.winner.schedule.lr(144) < stalled.winner.schedule.lr(96) / 40


def test_a_stall_of_two_evaluations_does_not_end_a_run_that_has_come_far(tmp_path):
    losses = {32: 1.3, 64: 0.68, 96: 0.73, 160: 0.76, 313: 0.4}
    player = Player(tmp_path, job_with(sweep=None), lambda _, step: {"eval_loss": losses[step]})
    assert player.play().steps == 313


def test_a_rising_metric_keeps_a_run_going_though_its_loss_is_flat(tmp_path):
    job = job_with(
        eval_rows=40, eval={"metrics": ["exact_match"]}, sweep={"metric": "exact_match", "trials": 1}
    )
    player = Player(tmp_path, job, lambda params, step: flat(params, step) | {"exact_match": step / 400})
    assert player.play().steps > 300


def test_a_plain_run_sees_every_row_even_if_it_is_flat_from_the_start(tmp_path):
    job = job_with(40_000, 1000, sweep=None)
    assert job.epoch_steps <= Player(tmp_path, job, flat).play().steps < job.steps


@pytest.mark.parametrize("best_lr", [6e-5, 2.5e-4, 1e-3, 4e-3, 1.5e-2])
def test_the_search_finds_the_rate_even_beyond_its_first_three(tmp_path, best_lr):
    winner = Player(tmp_path, job_with(), learning(best_lr)).play().winner
    assert (winner.status, winner.params["lora.r"]) == ("finished", 64)
    assert winner.params["train.lr"] == pytest.approx(best_lr, rel=0.1)


def test_a_high_rank_that_starts_slowly_still_gets_its_turn(tmp_path):
    def scores(params, step):
        slow_start = 0.3 - min(step, 100) / 200 if params["lora.r"] == 64 else 0
        return {"eval_loss": learning()(params, step)["eval_loss"] + slow_start}

    player = Player(tmp_path, job_with(), scores).play()
    assert max(player.trials, key=lambda trial: len(trial.history)).params["lora.r"] == 16
    assert (player.winner.status, player.winner.params["lora.r"]) == ("finished", 64)


@pytest.mark.parametrize(("rows", "eval_rows", "limit"), [(300, 100, 20), (640, 128, 20), (3800, 200, 5)])
@pytest.mark.parametrize("scores", [learning(), learning(4e-3), learning(overfits_after=30), flat])
def test_the_search_costs_what_check_says_and_about_a_tenth_of_a_grid(
    tmp_path, rows, eval_rows, limit, scores
):
    job = job_with(rows, eval_rows)
    player = Player(tmp_path, job, scores).play()
    assert least_work(job, job).steps <= player.steps <= most_work(job, job).steps
    assert least_work(job, job).evaluations <= player.evaluations <= most_work(job, job).evaluations
    assert player.epochs <= limit
    assert len({trial.params["lora.r"] for trial in player.trials}) > 1


@pytest.mark.parametrize(("rows", "eval_rows"), [(300, 500), (640, 400), (640, 3080), (10_000, 3080)])
def test_a_large_held_out_set_leaves_the_leader_a_plain_runs_steps(tmp_path, rows, eval_rows):
    job = job_with(rows, eval_rows)
    player = Player(tmp_path, job, learning()).play()
    assert len(player.winner.history) == job_with(rows, eval_rows, sweep=None).steps
    assert player.steps <= most_work(job, job).steps and player.evaluations <= most_work(job, job).evaluations


@pytest.mark.parametrize(("rows", "eval_rows", "best", "steps"), [(640, 128, 64, 80), (300, 100, 75, 94)])
def test_a_leader_that_overfits_is_decayed_from_its_best_step(tmp_path, rows, eval_rows, best, steps):
    job = job_with(rows, eval_rows)
    player = Player(tmp_path, job, learning(best_lr=5e-4, overfits_after=best)).play()
    leader, decayed = player.trials[2], next(t for t in player.trials if "train.max_steps" in t.params)
    assert leader.kept_step(job.spec) == len(player.taken_over) == best
    assert decayed.params == leader.params | {"train.max_steps": steps}
    rates = [[trial.schedule.lr(step) for step in range(1, best + 1)] for trial in (leader, decayed)]
    assert rates[0] == rates[1] and decayed.schedule.lr(steps) < rates[0][-1] / 10


@pytest.mark.parametrize(("search", "left"), [("grid", 40 + 2 * 320), ("random", 3 * 320)])
def test_the_steps_left_count_the_longer_trials_that_are_still_to_come(tmp_path, search, left):
    space = {"train.epochs": [1, 8], "lora.r": [4, 16]}
    job = job_with(sweep={"search": search, "scheduler": "none", "space": space})
    first = Player(tmp_path, job, learning()).play().trials[0]
    assert steps_left(job, [first], {first.id: len(first.history)}) == left


def test_a_searched_length_takes_over_no_steps(tmp_path):
    job = job_with(sweep={"search": "grid", "space": {"train.max_steps": [8, 4]}})
    first, second = Player(tmp_path, job, learning()).play().trials
    assert shared_start([replace(first, params={})], second) is None


def test_the_sweeps_metric_decides_the_race(tmp_path):
    def scores(params, step):
        return learning(1e-3)(params, step) | {"exact_match": -learning(2.5e-4)(params, step)["eval_loss"]}

    job = job_with(eval_rows=40, eval={"metrics": ["exact_match"]}, sweep={"metric": "exact_match"})
    assert Player(tmp_path, job, scores).play().winner.params["train.lr"] == pytest.approx(2.5e-4, rel=0.1)


def test_if_the_first_rates_all_diverge_the_search_goes_lower(tmp_path):
    def scores(params, step):
        return {"eval_loss": 1 / step if params["train.lr"] < 3e-4 else None}

    assert Player(tmp_path, job_with(), scores).play().winner.status == "finished"


@pytest.mark.parametrize("scores", [learning(4e-3), flat, learning(overfits_after=64)])
def test_a_restart_after_any_segment_changes_nothing(tmp_path, scores):
    unbroken = Player(tmp_path / "unbroken", job_with(), scores).play()
    for _ in unbroken.busy:
        broken = Player(tmp_path / "broken", job_with(), scores).play(segments=1)
    assert broken.trials == unbroken.trials
    assert next_trials(job_with(), broken.trials, False) == []


@pytest.mark.parametrize("seed", range(5))
def test_further_groups_each_train_a_neighbour_beside_the_leader(tmp_path, seed):
    alone = Player(tmp_path / "alone", job_with(), learning()).play()
    several = Player(tmp_path / "several", job_with(), learning(), groups=3, seed=seed).play()
    assert several.winner.history == alone.winner.history
    assert sum(len(trial.history) > 300 for trial in several.trials) == 3
    assert several.busy[0] == max(several.busy[4:]) == 3
    assert next_trials(job_with(), several.trials, False) == []


@pytest.mark.parametrize("trials", [1, 2, 3, 4, 7])
def test_trials_caps_the_search_and_raising_it_extends_it(tmp_path, trials):
    job = job_with(sweep={"trials": trials})
    first = Player(tmp_path, job, learning()).play()
    assert len(first.trials) == trials and first.winner.status == "finished"
    assert first.steps <= most_work(job, job).steps
    extended = Player(tmp_path, job_with(sweep={"trials": 8}), learning()).play()
    assert len(extended.trials) > trials or trials == 7
    for before, after in zip(first.trials, extended.trials, strict=False):
        assert after.history[: len(before.history)] == before.history


@pytest.mark.parametrize("scores", [learning(), learning(4e-3), flat])
@pytest.mark.parametrize(
    ("rows", "eval_rows", "sections"),
    [
        (640, 128, {"train": {"schedule": "constant", "eval_every": 200}}),
        (640, 128, {"train": {"warmup_steps": 200}}),
        (300, 100, {"eval": {"metrics": ["exact_match"]}}),
        (70_000, 1000, {"train": {"batch_size": 128, "eval_every": None}}),
    ],
    ids=str,
)
def test_the_budget_cuts_no_warmup_and_no_first_epoch(tmp_path, rows, eval_rows, sections, scores):
    job = job_with(rows, eval_rows, **sections)
    player = Player(tmp_path, job, lambda *point: scores(*point) | {"exact_match": 0}).play()
    assert least_work(job, job).steps <= player.steps <= most_work(job, job).steps
    for trial in (trial for trial in player.trials if trial.status == "finished"):
        assert len(trial.history) >= job.epoch_steps and trial.schedule.peak_lr == trial.params["train.lr"]


def test_a_given_rank_is_kept(tmp_path):
    trials = Player(tmp_path, job_with(lora={"r": 8}), learning()).play().trials
    assert [list(trial.params) for trial in trials] == [["train.lr"]] * 3


@pytest.mark.parametrize(("train", "limit"), [({}, 2), ({"epochs": 2}, 1)])
def test_a_given_rank_and_rate_leave_only_the_length_to_search(tmp_path, train, limit):
    job = job_with(lora={"r": 8}, train={"lr": 1e-4} | train)
    player = Player(tmp_path, job, learning(overfits_after=64)).play()
    assert len(player.trials) == max_trials(job) == limit
    assert "0.0001 and rank 8" in player.said
    assert least_work(job, job).steps <= player.steps <= most_work(job, job).steps <= limit * job.steps


@pytest.mark.parametrize(("rows", "eval_rows"), [(36, 12), (872, 128), (19_000, 1000)])
def test_a_run_that_generates_answers_can_still_end_early(tmp_path, rows, eval_rows):
    job = job_with(rows, eval_rows, sweep=None, eval={"metrics": ["exact_match"]})
    player = Player(tmp_path, job, lambda _, step: {"eval_loss": step, "exact_match": 0}).play()
    assert player.steps <= 0.8 * job.steps and "stopped improving" in player.said


@pytest.mark.parametrize("every", [1, 5, 20])
def test_the_users_own_evaluations_cost_the_search_no_steps(tmp_path, every):
    player = Player(tmp_path, job_with(train={"eval_every": every}), learning()).play()
    whole = [len(trial.history) for trial in player.trials if trial.status == "finished"]
    assert len(whole) == 2 and max(whole) == 313


def test_a_spare_group_races_the_next_rate_beyond_the_edge(tmp_path):
    player = Player(tmp_path, job_with(), learning(4e-3), groups=4).play(segments=4)
    assert [trial.params["train.lr"] for trial in player.fill(False)] == [0.0038, 0.0075]


def worsening(params, step):
    """Overfits after 64 steps, unless the rate decays from there."""
    return learning(overfits_after=math.inf if "train.max_steps" in params else 64)(params, step)


@pytest.mark.parametrize(
    ("sections", "scores", "reason"),
    [
        ({}, worsening, "That longer trial did no better"),
        ({"sweep": None, "train": {"select": "last", "epochs": 8}}, worsening, "passed its best"),
        ({"sweep": None, "train": {"epochs": 2}}, flat, "levelled off"),
    ],
)
def test_more_steps_are_not_advised_against_the_evidence(tmp_path, sections, scores, reason):
    said = Player(tmp_path, job_with(**sections), scores).play().said
    assert reason in said and "would probably not help" in said


def test_the_summary_says_if_the_winner_is_at_an_edge(tmp_path):
    inside, high = (
        Player(tmp_path / str(lr), job_with(sweep={"trials": 4}), learning(lr)).play() for lr in (1e-3, 4e-3)
    )
    assert "The winner has the highest rank of those." in inside.said
    assert "The winner has the highest rate and the highest rank of those." in high.said


def test_a_race_that_time_cut_off_says_so_and_asks_for_time(tmp_path):
    job = job_with(train={"schedule": "cosine"})
    said = Player(tmp_path, job, learning()).play(segments=2).play(out_of_time=True).said
    assert "since time ran out" in said and "raise sweep.max_time" in said and "sweep.trials" not in said


def test_a_warmup_that_time_cut_off_names_both_rates(tmp_path):
    job = job_with(train={"warmup_steps": 128})
    said = Player(tmp_path, job, learning()).play(segments=1).play(out_of_time=True).said
    assert "rate of 0.000235 (its warmup to 0.00094 was cut short)" in said


def test_time_that_was_reserved_for_a_decay_is_not_counted_twice(tmp_path):
    def budget(max_time):
        return TimeBudget(Folder(str(tmp_path)), job_with(sweep={"max_time": max_time}).spec)

    spent = budget("60m")
    spent.seconds = 2400
    spent.tick(True, reserve=1100)
    assert not spent.is_up
    spent.tick(True, reserve=1200)
    spent.seconds = 3590
    spent.tick(False)
    assert spent.is_up and budget("60m").is_up and not budget("70m").is_up


def test_a_given_rate_length_and_list_of_ranks_are_kept(tmp_path):
    sweep = {"search": "auto", "space": {"lora.r": [2, 8]}}
    player = Player(tmp_path, job_with(train={"lr": 3e-4, "epochs": 2}, sweep=sweep), learning()).play()
    assert [(trial.params, trial.schedule.peak_lr) for trial in player.trials] == [
        ({"lora.r": 8}, 3e-4),
        ({"lora.r": 2}, 3e-4),
    ]
    assert {len(trial.history) for trial in player.trials if trial.status == "finished"} == {80}


@pytest.mark.parametrize("segments", [1, 3, 4, 5, 6])
def test_when_time_is_up_the_leader_decays_and_more_time_gets_the_whole_result(tmp_path, segments):
    player = Player(tmp_path / "cut", job_with(), learning()).play(segments)
    hurried = player.play(out_of_time=True).winner
    assert hurried.status == "finished" and hurried.cut_short and "time ran out" in player.said
    assert hurried.schedule.lr(len(hurried.history)) < hurried.schedule.peak_lr / 10
    assert sum(trial.status == "finished" for trial in player.trials) == 1
    unhurried = Player(tmp_path / "whole", job_with(), learning()).play().winner
    assert (player.play().winner.params, player.winner.history) == (unhurried.params, unhurried.history)
