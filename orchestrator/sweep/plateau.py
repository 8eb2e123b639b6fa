"""Whether a trial's held-out scores still improve by a worthwhile amount."""

from workers.contract.plan import Plan
from workers.contract.protocol import StepRecord
from workers.contract.schedule import DECAY_RATIO, Schedule
from workers.sections import LOSS
from workers.spec import Goal

WORTHWHILE = 0.05  # of the score
# At a constant rate, scores jump by a tenth from one evaluation to the next, and stall for a few before they
# fall again. So the comparison is with the run as it was at a third of its steps.
_LOOK_BACK = 3


def has_plateaued(goal: Goal, history: list[StepRecord], since: int = 0) -> bool:
    """Whether neither the goal nor the loss has gained since a third of the steps, or a later step `since`.

    Either counts, because a metric often stays at 0 while the loss falls.
    """
    scored = [record for record in history if record.get(LOSS) is not None]
    early = [record for record in scored if record["step"] <= max(since, len(history) // _LOOK_BACK)]
    if not early:
        return False
    for name, sign in {LOSS: 1, goal.metric: goal.sign}.items():
        before, now = (min(sign * record[name] for record in records) for records in (early, scored))
        if before - now > WORTHWHILE * abs(before):
            return False
    return True


def should_decay(trial: Plan, history: list[StepRecord]) -> bool:
    return trial.is_adaptive and _may_decay(trial, len(history)) and has_plateaued(trial.spec.goal, history)


def shortest_schedule(trial: Plan) -> Schedule:
    """Returns the trial's schedule if its scores start the decay as early as they can."""
    schedule = trial.schedule()
    stops = schedule.stops if trial.is_adaptive else []
    possible = (stop for stop in stops if stop >= _LOOK_BACK * stops[0] and _may_decay(trial, stop))
    return schedule.decaying_after(next(possible, schedule.steps))


def _may_decay(trial: Plan, step: int) -> bool:
    """Whether the warmup is over, and a decay from here would end with every row seen."""
    decay = 0 if trial.spec.train.schedule == "constant" else DECAY_RATIO * step
    return step >= trial.schedule().warmup_steps and step + decay >= trial.epoch_steps
