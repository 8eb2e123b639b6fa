"""Decides what a segment's outcome means for its trial."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from orchestrator.run_folder.journal import Journal, TrialState
from workers.contract.protocol import WorkResult, has_diverged
from workers.contract.schedule import Schedule
from workers.spec import Spec

_RUNGS = (0.25, 0.5)  # as shares of a trial's own length
_SHARE_BINS = 20


class EarlyStopper:
    def __init__(self, spec: Spec, rows: int, journal: Journal) -> None:
        self._spec, self._rows = spec, rows
        self._heats: dict[tuple[Any, ...], ASHAScheduler] = {}
        for trial, steps in journal.reports:
            state = journal.trials[trial]
            self.judge(state, WorkResult(history=state.history[:steps]))

    def schedule(self, state: TrialState) -> Schedule:
        return Schedule(self._spec.with_params(state.params).train, self._rows)

    def judge(self, state: TrialState, outcome: WorkResult) -> TrialState:
        if outcome.error:
            return replace(state, status="failed", error=str(outcome.error))
        state = replace(state, history=outcome.history)
        if has_diverged(state.history[-1]):
            return replace(state, status="diverged")
        if len(state.history) == self.schedule(state).steps:
            return replace(state, status="finished")
        return replace(state, status="stopped" if self._falls_behind(state) else "running")

    def _falls_behind(self, state: TrialState) -> bool:
        if not (self._spec.sweep and self._spec.sweep.scheduler == "asha" and (heat := self._heat(state))):
            return False
        if heat not in self._heats:  # an ASHA of one rung
            self._heats[heat] = ASHAScheduler(
                "rung", "cost", "min", max_t=2, grace_period=1, reduction_factor=2
            )
        trial: Any = SimpleNamespace(trial_id=state.id)  # Tune's own ids change at every start
        controller: Any = None  # ASHA does not use it
        self._heats[heat].on_trial_add(controller, trial)
        result = {"rung": 1, "cost": state.cost(self._spec)}
        return self._heats[heat].on_trial_result(controller, trial, result) == TrialScheduler.STOP

    def _heat(self, state: TrialState) -> tuple[Any, ...] | None:
        """Equal for the trials that this one competes with at this step; None if the step is no rung."""
        schedule, step = self.schedule(state), len(state.history)
        judged_at = [next(s for s in schedule.stops if s >= share * schedule.steps) for share in _RUNGS]
        if step not in judged_at:
            return None
        # Default evaluations fall on the rungs. The user's own may fall anywhere after them.
        own_steps = schedule.train.eval_every is not None
        share = (
            round(_SHARE_BINS * step / schedule.steps) / _SHARE_BINS
            if own_steps
            else _RUNGS[judged_at.index(step)]
        )
        # Early losses hardly differ by rank, so a trial's first heat is among its own rank.
        lora = self._spec.with_params(state.params).lora
        return share, lora.r if lora and step == judged_at[0] else None
