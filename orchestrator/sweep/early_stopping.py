"""Decides, after each segment, whether a trial goes on, decays, is set aside or has ended."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from orchestrator.run_folder.journal import Journal, TrialState
from orchestrator.sweep.plateau import should_decay
from workers.contract.plan import Plan
from workers.contract.protocol import WorkResult, has_diverged

Bracket = tuple[float, int | None]  # the fraction of training done, and at the first rung the LoRA rank

RUNGS = (0.25, 0.5)  # as fractions of a trial's own length
_PROGRESS_BINS = 20


class EarlyStopper:
    """Its ASHA has a reduction factor of 2. It replays the journal, so a resumed sweep keeps its rungs."""

    def __init__(self, job: Plan, journal: Journal) -> None:
        self._job, self._spec = job, job.spec
        self._rewards: dict[Bracket, dict[str, float]] = defaultdict(dict)  # by trial; higher is better
        for trial, steps in journal.reports:
            state = journal.trials[trial]
            schedule = state.schedule_in(job)  # a flexible one is the default search's, and has other rungs
            if steps < schedule.steps and not (
                schedule.is_flexible or has_diverged(state.history[steps - 1])
            ):
                self._is_below_median(replace(state, history=state.history[:steps]))

    def decide(self, state: TrialState, result: WorkResult, out_of_time: bool = False) -> TrialState:
        if result.error:
            return replace(state, status="failed", error=str(result.error))
        # A trial that lost checkpoints may be behind the journal, whose steps stand.
        state = replace(state, history=state.history + result.history[len(state.history) :])
        if has_diverged(state.history[-1]):
            return replace(state, status="diverged")
        schedule, step = state.schedule_in(self._job), len(state.history)
        if schedule.is_flexible and should_decay(self._job.for_trial(state.params), state.history):
            schedule = schedule.decaying_after(step)
        if out_of_time and state.pause_at is None and schedule.is_flexible and step < schedule.decay_start:
            schedule, state = schedule.decaying_after(step), replace(state, cut_short=True)
        state = replace(state, schedule=schedule)
        if step == schedule.steps:
            return replace(state, status="finished")
        if step >= (state.pause_at or schedule.steps) or self._is_below_median(state):
            return replace(state, status="stopped")
        if out_of_time and not schedule.is_winding_down(step):
            return replace(state, status="stopped", cut_short=True)
        return replace(state, status="running")

    def _is_below_median(self, state: TrialState) -> bool:
        """Enters the trial in its bracket, once, and compares it with those that came before."""
        if not (self._spec.sweep and self._spec.sweep.scheduler == "asha"):
            return False
        bracket, cost = self._bracket(state), state.cost(self._spec)
        if bracket is None or cost is None or state.id in self._rewards[bracket]:
            return False
        earlier = list(self._rewards[bracket].values())
        self._rewards[bracket][state.id] = -cost
        # Tune's own arithmetic: `np.median` can round the other way, which decides near ties.
        return bool(earlier and -cost < np.nanpercentile(earlier, 50))

    def _bracket(self, state: TrialState) -> Bracket | None:
        """Returns a key for the trials that this one competes with at this step; None if it is no rung."""
        schedule, step = state.schedule_in(self._job), len(state.history)
        rung_steps = [min(end for end in schedule.stops if end >= rung * schedule.steps) for rung in RUNGS]
        if step not in rung_steps:
            return None
        progress = RUNGS[rung_steps.index(step)]
        # The user's evaluations may fall anywhere after a rung.
        if self._spec.train.eval_every not in ("auto", None):
            progress = round(_PROGRESS_BINS * step / schedule.steps) / _PROGRESS_BINS
        # Early losses hardly differ by LoRA rank, so at the first rung a trial meets only its own rank.
        lora = self._spec.with_params(state.params).lora
        return progress, lora.r if lora and step == rung_steps[0] else None
