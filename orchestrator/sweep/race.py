"""The default search: race some rates, train the leader to its end, then try the best trial's neighbours.

Each call replays the search over the trials so far, and returns what it asks for that they lack. A decision
waits for all the results that it rests on, so neither a kill nor their order changes it.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

from orchestrator.run_folder.journal import TrialState
from orchestrator.sweep.plateau import has_plateaued
from workers.contract.plan import Plan, rounded
from workers.contract.protocol import StepRecord, has_diverged, kept_record
from workers.contract.schedule import DECAY_RATIO, Schedule
from workers.sections import LOSS, Params
from workers.sections.sweep import LR, RANK, trial_count

STEPS = "train.max_steps"
# A stored run is replayed with these. If they change, it needs its old ones, as from a migration.
_RACE_RANK = 64
_RUNG_STEPS = 20  # fewer do not rank rates that are a factor of two apart
_MAX_DOUBLINGS = 4  # of the rate, either way from the prior
_HOPELESS = 0.25  # a loss this far above the best one at the rung
_BUDGET = 2.45  # times the steps of the longest trial, with evaluations counted as steps
_COSTLIEST_EVALUATION = 1 / 24  # of the steps: a quarter of the rows, beside 8 epochs of the others
_SHORTEST = 0.6  # of the steps that a trial should have, if the budget is short
_SHORT_DECAY_RATIO = 0.25  # from a trial's best step, since further steps overfit


@dataclass(frozen=True)
class _Point:
    doublings: float  # of the prior's rate
    rank: int | None
    decay_start: int | None = None  # in place of the one that the trial would find itself


@dataclass(frozen=True)
class _Stage:
    """Trials that the search needs before it can go on."""

    points: list[_Point]
    pause_at: int | None = None
    steps: int | None = None  # at most
    spares: list[_Point] = field(default_factory=list)  # for groups that would otherwise wait


class Race:
    def __init__(self, job: Plan, trials: list[TrialState]) -> None:
        assert job.spec.sweep
        self._job, self._sweep = job, job.spec.sweep
        # A trial that a time budget made decay early says little, so its settings can be tried again.
        self._trials = [trial for trial in trials if not (trial.cut_short and trial.status == "finished")]
        self._ranks = sorted(self._sweep.choices(RANK) or []) if self._sweep.space else []
        self._searches_lr = job.spec.train.lr == "auto"
        usual = [rank for rank in self._ranks if rank <= _RACE_RANK] or self._ranks[:1]
        self._first = _Point(0, max(usual, default=None))
        self._paid: dict[_Point, int] = {}  # the steps that the replay has come across so far
        self._params = cache(self._params_of)

        self._schedule = schedule = job.schedule()
        self.rung = next(stop for stop in schedule.stops if stop >= min(_RUNG_STEPS, schedule.steps / 7))
        # Generating answers, a large data.eval and a given train.eval_every come on top, or they would leave
        # the leader few steps.
        self._priced_stops = job.for_trial({"train.eval_every": "auto"}).schedule().stops
        self._evaluation = job.eval_rows / job.spec.train.batch_size
        if job.is_adaptive:
            self._evaluation = min(self._evaluation, _COSTLIEST_EVALUATION * job.steps)
        self._budget = _BUDGET * job.steps
        # Three rates at a high rank, which usually wins, and the prior's rate at the rank below.
        rates = [replace(self._first, doublings=doublings) for doublings in (1, -1) if self._searches_lr]
        self.racers = [self._first, *rates, *(_Point(0, rank) for rank in usual[-2:-1])]
        # The first trial has the prior, which may have depended on the model.
        self._prior = trials[0].params.get(LR) if trials else None

    def next_trials(self, groups: int) -> list[TrialState]:
        """Returns the trials to start, which have no id yet, and those to take up again."""
        self._paid = {}
        for stage in self._stages():
            if points := [point for point in stage.points if not self._has_reached(point, stage.pause_at)]:
                whole = sum(trial.pause_at is None for trial in self._trials)
                # Each further group gets one trial beyond the budget, unless sweep.trials asks for more.
                if self._sweep.trials or whole < groups:
                    points += self._admitted([point for point in stage.spares if self._is_open(point)])
                return [self._as_wanted(point, stage) for point in points if self._is_open(point)]
        return []

    def max_trials(self) -> int:
        """With one rate and one rank, only an earlier decay is left to try."""
        limit = trial_count(self._sweep)
        if self._searches_lr or len(self._ranks) > 1:
            return limit
        return min(limit, 2 if self._job.is_adaptive else 1)

    def most_trials(self) -> float:
        """The most that the search can cost on one group, in whole trials."""
        limit, whole = self.max_trials(), self._price(self._job.steps)
        if self._sweep.trials and limit > len(self.racers):
            return limit
        leader = self.fewest_steps(self._job.steps) / self._job.steps if self._job.is_adaptive else 1
        race = self.most_racers() * self._price(self.rung) / whole
        return min(limit, max(self._budget / whole, leader + race))

    def most_racers(self) -> int:
        beyond_the_edge = _MAX_DOUBLINGS - 1 if self._searches_lr else 0
        return min(trial_count(self._sweep), len(self.racers) + beyond_the_edge)

    def fewest_steps(self, wanted: int) -> int:
        """The steps below which the budget cuts no trial. They hold an epoch, and the warmup and a decay."""
        needed = max(self._job.epoch_steps, (1 + DECAY_RATIO) * self._schedule.warmup_steps)
        return min(wanted, int(max(_SHORTEST * wanted, needed + 2)))  # 2 for the rounding of the decay

    def _stages(self) -> Iterator[_Stage]:
        """Yields each stage, and is resumed only once that has been trained."""
        points = self.racers
        while points := self._admitted(points):
            further = [other for point in points for other in self._unraced_rates(point) if self._paid]
            yield _Stage(points, pause_at=self.rung, spares=further)
            self._paid |= dict.fromkeys(points, self.rung)
            points = self._beyond_the_edge()

        tried: list[_Point] = []
        while stage := self._next_whole_trial(tried):
            yield stage
            tried += stage.points
            self._paid[tried[-1]] = len(self._history(tried[-1]))

    def _beyond_the_edge(self) -> list[_Point]:
        """Returns the next rate outwards, if the best at the rung is the highest or the lowest so far."""
        raced = list(self._paid)
        diverged = [point for point in raced if has_diverged((self._history(point) or [{}])[-1])]
        if not (ranked := self._standings(raced) or sorted(diverged, key=lambda point: point.doublings)):
            return []
        return self._unraced_rates(ranked[0])

    def _unraced_rates(self, point: _Point) -> list[_Point]:
        raced = {other.doublings for other in self._paid}
        return [other for other in self._other_rates(point, 1) if other.doublings not in raced]

    def _next_whole_trial(self, tried: list[_Point]) -> _Stage | None:
        finished = [point for point in tried if (trial := self._trial(point)) and trial.status == "finished"]
        if not finished:
            return self._leader(tried)
        best = min(finished, key=lambda point: self._cost(self._history(point)))
        trial = self._trial(best)
        assert trial
        neighbours = [point for point in dict.fromkeys(self._neighbours(best, trial)) if point not in tried]
        for point in (point for point in neighbours if self._admitted([point])):
            wanted = self._fixed_steps(point) or len(trial.history)  # the best's, for a fair comparison
            steps = wanted if len(self._paid) < (self._sweep.trials or 0) else self._affordable(point, wanted)
            if steps >= (self.fewest_steps(wanted) if self._can_shorten(point) else wanted):
                spares = [other for other in neighbours if other.decay_start == best.decay_start]
                return _Stage([point], None, steps, [other for other in spares if other != point])
        return None

    def _leader(self, tried: list[_Point]) -> _Stage | None:
        if not (standings := self._standings([point for point in self._paid if point not in tried])):
            return None
        leader, whole = standings[0], self._job.steps
        spares = [*self._promising(self._other_rates(leader, 1)), *self._other_ranks(leader)]
        return _Stage([leader], None, max(self._affordable(leader, whole), self.fewest_steps(whole)), spares)

    def _affordable(self, point: _Point, steps: int) -> int:
        """Returns as many of these steps as the budget can pay for."""
        spent = sum(self._price_of(other, paid) for other, paid in self._paid.items() if other != point)
        left = self._budget - self._evaluation - spent
        return bisect_right(range(1, steps + 1), left, key=partial(self._price_of, point))

    def _can_shorten(self, point: _Point) -> bool:
        return self._job.is_adaptive and point.decay_start is None

    def _neighbours(self, best: _Point, trial: TrialState) -> list[_Point]:
        """Lists what is worth trying beside a finished trial, the most promising first."""
        nearby = [*self._promising(self._other_rates(best, 1)), *self._other_ranks(best)]
        if best.rank != self._first.rank:  # early curves say little about the rank
            nearby = [*self._standings(self._rate_racers())[:1], *nearby]
        stable = trial.history[: trial.schedule_in(self._job).decay_start]
        if shorter := self._decaying_at_the_peak(best, stable):
            if self._shared_steps(shorter):  # it overfitted, and its best weights have had no decay
                nearby.insert(0, shorter)
            elif shorter.decay_start != len(stable) and has_plateaued(self._job.spec.goal, stable):
                nearby.append(shorter)
        return nearby + self._other_rates(best, 0.5)

    def _decaying_at_the_peak(self, point: _Point, stable: list[StepRecord]) -> _Point | None:
        """Moves the decay to the best of the steps before it, if that cuts no warmup and no first epoch."""
        peak = kept_record(stable, self._job.spec)
        if not (peak and self._can_shorten(point)) or self._schedule.decay == "constant":
            return None
        is_late_enough = peak["step"] >= max(self._schedule.warmup_steps, self._job.epoch_steps)
        return replace(point, decay_start=peak["step"]) if is_late_enough else None

    def _other_rates(self, point: _Point, doublings: float) -> list[_Point]:
        others = (point.doublings + doublings, point.doublings - doublings) if self._searches_lr else ()
        return [replace(point, doublings=other) for other in others if abs(other) <= _MAX_DOUBLINGS]

    def _other_ranks(self, point: _Point) -> list[_Point]:
        if point.rank is None:
            return []
        index = self._ranks.index(point.rank)
        return [replace(point, rank=rank) for rank in self._ranks[index + 1 :][:1] + self._ranks[:index][-1:]]

    def _promising(self, points: list[_Point]) -> list[_Point]:
        """Orders points by how their rates did in the race, without those that were far behind."""
        raced = self._rate_racers()
        standings = self._standings(raced)
        if standings and self._job.spec.goal.metric == LOSS:
            losses = [self._kept(self._history(point)[: self.rung])[LOSS] for point in standings]
            standings = standings[: bisect_right(losses, losses[0] + _HOPELESS * abs(losses[0]))]
        close = [point.doublings for point in standings]
        unraced = [point for point in points if all(point.doublings != other.doublings for other in raced)]
        return [point for rate in close for point in points if point.doublings == rate] + unraced

    def _rate_racers(self) -> list[_Point]:
        return [point for point in self._paid if point.rank == self._first.rank and not point.decay_start]

    def _standings(self, points: list[_Point]) -> list[_Point]:
        """Orders the points that reached the rung by their scores there."""
        histories = {point: self._history(point)[: self.rung] for point in points}
        sound = [point for point, steps in histories.items() if len(steps) == self.rung]
        sound = [point for point in sound if not has_diverged(histories[point][-1])]
        return sorted(sound, key=lambda point: self._cost(histories[point]))

    def _kept(self, history: list[StepRecord]) -> StepRecord:
        kept = kept_record(history, self._job.spec)
        assert kept  # a sweep has held-out rows
        return kept

    def _cost(self, history: list[StepRecord]) -> tuple[float, float]:
        return self._job.spec.goal.cost(self._kept(history))

    def _price(self, steps: int) -> float:
        """What a trial of this length costs with its evaluations, in training steps."""
        evaluations = sum(stop < steps for stop in self._priced_stops) + 1 if steps else 0
        return steps + evaluations * self._evaluation

    def _price_of(self, point: _Point, steps: int) -> float:
        return self._price(steps) - self._price(self._shared_steps(point))

    def _shared_steps(self, point: _Point) -> int:
        """The steps that a point does not train, since a longer trial keeps its checkpoint there."""
        longer = replace(point, decay_start=None)
        paid = self._history(longer)[: self._paid.get(longer, 0)]
        kept = kept_record(paid, self._job.spec)
        return kept["step"] if kept and kept["step"] == point.decay_start else 0

    def _fixed_steps(self, point: _Point) -> int | None:
        return point.decay_start and self._decayed(self._schedule, point).steps

    def _decayed(self, schedule: Schedule, point: _Point) -> Schedule:
        if point.decay_start is None:
            return schedule
        return schedule.decaying_after(point.decay_start, _SHORT_DECAY_RATIO)

    def _admitted(self, points: list[_Point]) -> list[_Point]:
        """Drops the new trials for which sweep.trials leaves no room."""
        room = max(0, trial_count(self._sweep) - len(self._trials))
        beyond = [point for point in points if not self._trial(point)][room:]
        return [point for point in points if point not in beyond]

    def _params_of(self, point: _Point) -> Params:
        params: Params = {RANK: point.rank} if point.rank else {}
        if self._searches_lr:
            first: Params = {RANK: self._first.rank} if self._first.rank else {}
            anywhere = replace(self._job, hidden_size=0)
            by_rank = anywhere.for_trial(params).lr / anywhere.for_trial(first).lr  # if alpha follows it
            params[LR] = rounded(
                (self._prior or self._job.for_trial(first).lr) * by_rank * 2**point.doublings
            )
        return params | ({STEPS: self._fixed_steps(point)} if point.decay_start else {})

    def _trial(self, point: _Point) -> TrialState | None:
        params = self._params(point)
        return next((trial for trial in self._trials if trial.params == params), None)

    def _history(self, point: _Point) -> list[StepRecord]:
        return trial.history if (trial := self._trial(point)) else []

    def _is_open(self, point: _Point) -> bool:
        """Whether the point's trial could be started, or taken up again."""
        return not (trial := self._trial(point)) or trial.status == "stopped"

    def _has_reached(self, point: _Point, pause_at: int | None) -> bool:
        if not (trial := self._trial(point)):
            return False
        has_ended = trial.status not in ("running", "stopped")
        return has_ended or (pause_at is not None and len(trial.history) >= pause_at)

    def _as_wanted(self, point: _Point, stage: _Stage) -> TrialState:
        trial = self._trial(point) or TrialState("", self._params(point))
        whole = self._job.for_trial(self._params(replace(point, decay_start=None))).schedule()
        schedule = trial.schedule or self._decayed(whole, point)
        if stage.steps and stage.steps < schedule.steps and self._can_shorten(point):
            schedule = schedule.lasting(stage.steps, done=len(trial.history))
        return replace(trial, schedule=schedule, pause_at=stage.pause_at, cut_short=False)


def shared_start(trials: list[TrialState], new: TrialState) -> tuple[TrialState, int] | None:
    """Finds an ended trial that differs from a new one only in its decay, and the steps that they share."""
    longer = {key: value for key, value in new.params.items() if key != STEPS}
    for trial in reversed(trials):
        is_alike = trial.status != "running" and trial.params in (new.params, longer)
        if is_alike and trial.schedule and new.schedule and new.schedule.is_flexible:
            return trial, min(trial.schedule.decay_start, new.schedule.decay_start)
    return None
