"""What a finished run found, in plain words: its settings, why it ended, and what would improve it."""

from dataclasses import replace
from statistics import fmean

from orchestrator.run_folder.journal import TrialState
from orchestrator.sweep.planner import is_race, next_trials
from orchestrator.sweep.plateau import WORTHWHILE, has_plateaued, should_decay
from orchestrator.sweep.race import STEPS
from orchestrator.text import counted
from workers.contract.plan import Plan
from workers.sections import LOSS
from workers.sections.sweep import LR, RANK
from workers.spec import Spec

_MEMORISED = 0.5  # a training loss below this share of the held-out one
_LAST_STEPS = 10


def findings(job: Plan, trials: list[TrialState], winner: TrialState, out_of_time: bool) -> list[str]:
    # A trial that is set aside and still wins was waiting for its turn when time ran out.
    if out_of_time and winner.status == "stopped" and is_race(job):
        winner = replace(winner, cut_short=True)
    searched = _searched(job, trials, winner, out_of_time) if is_race(job) else ""
    advice = _advice(job, winner) if job.eval_rows else ""
    losses = [lost_weights(job.spec, trial) for trial in trials if trial.lost]
    return [
        line for line in (_settings(job, winner), searched, _ending(job, winner), advice, *losses) if line
    ]


def lost_weights(spec: Spec, trial: TrialState) -> str:
    best, kept = replace(trial, lost=[]), trial.kept_step(spec)
    score = f"{spec.goal.metric} {best.scores(spec)[spec.goal.metric]:.4g}"
    cause = f"The checkpoint of {trial.id} at step {best.kept_step(spec)} ({score}) was deleted or damaged"
    return f"{cause}, so the trial keeps {f'step {kept}' if kept else 'no weights'}."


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
    lr, planned = winner.schedule_in(job).peak_lr, trial.spec.train.lr
    warmup = "" if planned in ("auto", lr) else f" (its warmup to {planned:g} was cut short)"
    return f"The weights are from {length}, at a learning rate of {lr:g}{warmup}{rank}."


def _searched(job: Plan, trials: list[TrialState], winner: TrialState, out_of_time: bool) -> str:
    rates, ranks = (sorted({t.params[key] for t in trials if key in t.params}) for key in (LR, RANK))
    tried, edges = [], []
    if len(rates) > 1:
        tried.append(f"rates from {rates[0]:g} to {rates[-1]:g}")
        ends = {rates[0]: "the lowest rate", rates[-1]: "the highest rate"}
        edges.append(ends.get(winner.params.get(LR)))
    if len(ranks) > 1:
        tried.append(f"ranks {', '.join(map(str, ranks))}")
        edges.append("the highest rank" if winner.params.get(RANK) == ranks[-1] else None)
    sentences = [f"The search tried {' and '.join(tried)}."] if tried else []
    if any(edges):
        sentences.append(f"The winner has {' and '.join(filter(None, edges))} of those.")
    if job.spec.train.lr != "auto":
        sentences.append("train.lr is set, so no other rate was tried.")
    if out_of_time:
        sentences.append("To search further, raise sweep.max_time and run again.")
    elif next_trials(job.for_trial({"sweep.trials": len(trials) + 1}), trials, out_of_time=False):
        sentences.append(f"To search further, set sweep.trials above {len(trials)} and run again.")
    return " ".join(sentences)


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


def _advice(job: Plan, winner: TrialState) -> str:
    trial = job.for_trial(winner.params)
    spec, history = trial.spec, winner.history
    # Only a plain likelihood is the same measure in training and on the held-out rows.
    is_comparable = spec.task_definition.has_eval_loss and not (
        spec.objective.label_smoothing or spec.objective.focal_gamma or spec.objective.rewards
    )
    training_loss = fmean(record["loss"] for record in history[-_LAST_STEPS:])
    repeats_rows = len(history) > trial.epoch_steps
    if repeats_rows and is_comparable and training_loss < _MEMORISED * history[-1][LOSS]:
        return "It fits the training rows far better than new ones, so more rows would help most."
    scored = [record for record in history if record.get(LOSS) is not None]
    no_help = f"so more steps would probably not help{'; more rows probably would' if repeats_rows else ''}"
    if is_race(job) and STEPS in winner.params:
        return f"That longer trial did no better, {no_help}."
    if len(scored) < 2:
        return "It was scored only at its end. To see whether more steps would help, set train.eval_every."
    if min(scored, key=spec.goal.cost) is not scored[-1]:
        return f"The held-out score had passed its best, {no_help}."
    if has_plateaued(spec.goal, history, since=scored[0]["step"]):
        return f"The held-out score had levelled off, with a gain of under {WORTHWHILE:.0%}, {no_help}."
    fix = "raise sweep.max_time" if winner.cut_short else f"try train.max_steps: {2 * len(history)}"
    return f"The held-out score was still improving, so more steps would probably help: {fix}."
