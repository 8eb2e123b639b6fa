"""What a job trains next, and how much it has left, whichever search it has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product

from orchestrator.run_folder.journal import TrialState
from orchestrator.sweep.early_stopping import RUNGS
from orchestrator.sweep.plateau import shortest_schedule
from orchestrator.sweep.race import Race
from orchestrator.sweep.search import grid, propose
from workers.contract.plan import Plan
from workers.sections.sweep import Params, trial_count

_LENGTH_KEYS = ("train.epochs", "train.max_steps", "train.batch_size")


@dataclass(frozen=True)
class Work:
    steps: int
    evaluations: int  # with the starting model's


def is_race(job: Plan) -> bool:
    return job.spec.sweep is not None and job.spec.sweep.search == "auto"


def next_trials(
    job: Plan,
    trials: list[TrialState],
    out_of_time: bool,
    groups: int = 1,
    searcher: Callable[[], Params | None] | None = None,
) -> list[TrialState]:
    """Returns the trials to start, which have no id yet, and the ended ones to take up again.

    `searcher` asks the user's own, which takes the place of the spec's search.
    """
    if out_of_time and trials:
        return _wind_down(job, trials) if is_race(job) else []
    if is_race(job):
        return Race(job, trials).next_trials(groups)
    params = searcher() if searcher else propose(job.spec, trials)
    return [] if params is None else [TrialState("", params, schedule=job.for_trial(params).schedule())]


def _wind_down(job: Plan, trials: list[TrialState]) -> list[TrialState]:
    """Decays the leader of a race that time has cut off, so that the winner is fit for use."""
    paused = [trial for trial in trials if trial.status == "stopped"]
    if not paused or any(trial.status in ("running", "finished") for trial in trials):
        return []
    leader = min(paused, key=lambda trial: (-len(trial.history), job.spec.goal.cost(trial.scores(job.spec))))
    done = len(leader.history)
    schedule = leader.schedule_in(job).decaying_after(done)
    if not (schedule.is_flexible and done < schedule.steps):
        return []
    return [replace(leader, schedule=schedule, pause_at=None, cut_short=True)]


def trials_left(job: Plan, trials: list[TrialState], out_of_time: bool, groups: int) -> int:
    """Counts the trials that could train now, or will as soon as the race is decided."""
    running = sum(trial.status == "running" for trial in trials)
    if out_of_time:
        return running
    if not is_race(job):
        return running + max(0, trial_count(job.spec.sweep) - len(trials))
    is_racing = all(trial.pause_at for trial in trials)
    return groups if is_racing else running + len(next_trials(job, trials, False, groups))


def max_trials(job: Plan) -> int:
    return Race(job, []).max_trials() if is_race(job) else trial_count(job.spec.sweep)


def least_work(job: Plan, shortest: Plan) -> Work:
    """The job's work if every trial ends as early as it can, without diverging or running out of time."""
    schedule, whole = shortest.schedule(), shortest_schedule(shortest)
    others, stop = trial_count(job.spec.sweep) - 1, whole.steps
    if is_race(job):
        race = Race(job, [])
        others, stop = min(others, len(race.racers) - 1), race.rung
        if job.is_adaptive and others:
            whole = whole.lasting(race.fewest_steps(job.steps), done=race.rung)
    elif job.spec.sweep and job.spec.sweep.scheduler == "asha":
        stop = next(stop for stop in schedule.stops if stop >= RUNGS[0] * schedule.steps)
    evaluations = 1 + len(whole.stops) + others * (schedule.stops.index(stop) + 1 if others else 0)
    return Work(whole.steps + others * stop, evaluations)


def most_work(job: Plan, longest: Plan) -> Work:
    """The job's work on one group if no trial ends early."""
    schedule = longest.schedule()
    race = Race(job, []) if is_race(job) else None
    trials = race.most_trials() if race else trial_count(job.spec.sweep)
    set_aside = race.most_racers() - 1 if race else 0  # each after few steps, but a whole evaluation
    return Work(math.ceil(trials * schedule.steps), 1 + set_aside + math.ceil(trials * len(schedule.stops)))


def steps_left(job: Plan, trials: list[TrialState], done: dict[str, int]) -> int:
    """The most steps that are left. `done` has each trial's steps, which may be ahead of the journal."""
    running = sum(
        max(0, (trial.pause_at or trial.schedule_in(job).steps) - done[trial.id])
        for trial in trials
        if trial.status == "running"
    )
    if is_race(job):
        return max(running, most_work(job, job).steps - sum(done.values()))
    return running + _unstarted_steps(job, len(trials))


def _unstarted_steps(job: Plan, started: int) -> int:
    """A grid's trials are known beforehand. Any other search may pick the longest each time."""
    if not (sweep := job.spec.sweep):
        return 0 if started else job.steps
    keys, count = [key for key in sweep.space if key in _LENGTH_KEYS], trial_count(sweep)

    @cache
    def steps(*values: float) -> int:
        return job.for_trial(dict(zip(keys, values, strict=True))).steps

    if sweep.search == "grid":
        return sum(steps(*(params[key] for key in keys)) for params in islice(grid(sweep), started, count))
    domains = (sweep.space[key] for key in keys)
    ends = (domain if isinstance(domain, list) else [domain.low, domain.high] for domain in domains)
    return max(0, count - started) * max(steps(*values) for values in product(*ends))
