"""What a finished run found, in plain words: its settings, why it ended, and what would improve it."""

from statistics import fmean

from orchestrator.run_folder.journal import TrialState
from orchestrator.sweep.planner import is_race, next_trials
from orchestrator.sweep.plateau import WORTHWHILE, has_plateaued, should_decay
from orchestrator.sweep.race import STEPS
from orchestrator.text import counted
from workers.contract.plan import Plan
from workers.sections import LOSS

_MEMORISED = 0.5  # a training loss below this share of the held-out one
_LAST_STEPS = 10


def findings(job: Plan, trials: list[TrialState], winner: TrialState) -> list[str]:
    trial = job.for_trial(winner.params)
    lines = [_settings(job, winner), *_searched(job, trials), _ending(job, winner)]
    return [*lines, _advice(trial, winner)] if job.eval_rows else lines


def _epochs(trial: Plan, steps: int) -> str:
    epochs = (
        f"{steps / trial.epoch_steps:.2g}"
        if steps < 10 * trial.epoch_steps
        else round(steps / trial.epoch_steps)
    )
    return f"{epochs} epoch{'' if epochs == '1' else 's'}"


def _settings(job: Plan, winner: TrialState) -> str:
    trial, steps = job.for_trial(winner.params), winner.kept_step(job.spec) or len(winner.history)
    rank = f" and rank {trial.spec.lora.r}" if trial.spec.lora else ""
    length = f"{counted(steps, 'step')} ({_epochs(trial, steps)})"
    return f"The weights are from {length}, at a learning rate of {winner.schedule_in(job).peak_lr:g}{rank}."


def _searched(job: Plan, trials: list[TrialState]) -> list[str]:
    if not (job.spec.sweep and is_race(job)):
        return []
    rates = sorted({trial.schedule_in(job).peak_lr for trial in trials})
    ranks = sorted({lora.r for trial in trials if (lora := job.for_trial(trial.params).spec.lora)})
    tried = [f"rates from {rates[0]:g} to {rates[-1]:g}"] if len(rates) > 1 else []
    tried += [f"ranks {', '.join(map(str, ranks))}"] if len(ranks) > 1 else []
    fixed = [] if job.spec.train.lr == "auto" else ["train.lr is set, so no other rate was tried."]
    lines = [f"The search tried {' and '.join(tried)}."] if tried else []
    if next_trials(job.for_trial({"sweep.trials": len(trials) + 1}), trials, out_of_time=False):
        fixed.append(f"To search further, set sweep.trials above {len(trials)} and run again.")
    return [" ".join(lines + fixed)] if lines or fixed else []


def _ending(job: Plan, winner: TrialState) -> str:
    trial, steps, schedule = job.for_trial(winner.params), len(winner.history), winner.schedule_in(job)
    given = trial.spec.train.max_steps or trial.spec.train.epochs != "auto"
    if winner.cut_short:
        reason = "time ran out"
    elif winner.status != "finished":
        reason = "other trials were ahead at that point"
    elif is_race(job) and STEPS in winner.params:
        reason = "a longer trial had stopped improving by then"
    elif given:
        reason = "that is the length that was asked for"
    elif steps < trial.steps and should_decay(trial, winner.history[: schedule.decay_start]):
        reason = "the held-out score had stopped improving by much"
    elif steps < trial.steps:
        reason = "the search had no more steps to give it"
    elif schedule.is_flexible:
        reason = "that is the most that train.epochs: auto gives this many rows"
    else:
        reason = "that is the fixed length that train.epochs: auto gives this job"
    return f"Training ended at step {steps:,}, since {reason}."


def _advice(trial: Plan, winner: TrialState) -> str:
    spec, history = trial.spec, winner.history
    peaked = winner.kept_step(spec) != len(history)
    # Only a plain likelihood is the same measure in training and on the held-out rows.
    is_comparable = spec.task_definition.has_eval_loss and not (
        spec.objective.label_smoothing or spec.objective.focal_gamma or spec.objective.rewards
    )
    training_loss = fmean(record["loss"] for record in history[-_LAST_STEPS:])
    repeats_rows = len(history) > trial.epoch_steps
    if repeats_rows and is_comparable and training_loss < _MEMORISED * history[-1][LOSS]:
        return "It fits the training rows far better than new ones, so more rows would help most."
    if peaked or has_plateaued(spec.goal, history):
        course = "passed its best" if peaked else f"gained under {WORTHWHILE:.0%} in the last two thirds"
        rows = "; more rows probably would" if repeats_rows else ""
        return f"The held-out score had {course}, so more steps would probably not help{rows}."
    if sum(LOSS in record for record in history) < 2:
        return "It was scored only at its end. To see whether more steps would help, set train.eval_every."
    fix = "raise sweep.max_time" if winner.cut_short else f"try train.max_steps: {2 * len(history)}"
    return f"The held-out score was still improving, so more steps would probably help: {fix}."
