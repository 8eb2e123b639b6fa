"""Asks the user's searcher for configurations, and tells it their results."""

from typing import Any

import numpy as np
from ray.tune.search import Searcher

from orchestrator.run_folder.journal import TrialState, trial_id
from orchestrator.specs.document import Document
from orchestrator.specs.rules import check_rules
from orchestrator.sweep.search import trial_settings
from orchestrator.sweep.tune_objects.binding import Binding, class_name, innermost
from orchestrator.sweep.tune_objects.results import ERRORS, Say, call, flat_result, has_ended, last_result
from workers.contract.plan import Plan
from workers.errors import InputError, first_line
from workers.sections import Params
from workers.sections.sweep import trial_limit
from workers.spec import flatten

_MAX_REPEATS = 64  # in a row, after which the searcher is taken to have nothing new
_MAX_WAITING = 8  # repeats of running trials, whose results it gets when those end


class SearcherRelay:
    """A new searcher is asked again for the trials that the journal has.

    While it answers with the same configurations, as a seeded one does, it gets their results as it did then.
    Its first other answer becomes the next trial, and it learns of the rest through `add_evaluated_point`.
    """

    def __init__(self, searcher: Any, binding: Binding, job: Plan, say: Say) -> None:
        self._searcher, self._binding, self._job, self._say = searcher, binding, job, say
        self._is_finished = self._has_said_untold = False

    def suggest(self, trials: dict[str, TrialState]) -> Params | None:
        """Returns a configuration that no trial has had. It stays pending until the journal has it."""
        sweep, binding = self._job.spec.sweep, self._binding
        assert sweep
        if len(trials) >= trial_limit(sweep):
            return None
        for _ in range(_MAX_REPEATS):
            if sum(len(ids) - 1 for ids in binding.ids.values()) >= _MAX_WAITING:
                return None
            if not (suggestion := binding.pending or self._ask(trial_id(len(trials)))):
                return None
            own_id, params = binding.pending = suggestion
            if not (same := next((trial for trial in trials.values() if self._is_same(trial, params)), None)):
                return params
            binding.pending = None
            binding.ids.setdefault(same.id, []).append(own_id)
            if has_ended(same):
                self._complete(same)
        self._is_finished = True
        return None

    def on_suggested(self, state: TrialState, earlier: dict[str, TrialState]) -> None:
        binding = self._binding
        params = binding.pending[1] if binding.pending else self.suggest(earlier)
        if binding.pending and params is not None and self._is_same(state, params):
            binding.ids[state.id], binding.pending = [binding.pending[0]], None

    def on_reported(self, state: TrialState, is_evaluated: bool) -> None:
        if has_ended(state) and state.id in self._binding.ids:
            self._complete(state, is_evaluated)
        elif has_ended(state):
            self._add_evaluated_point(state)
        elif is_evaluated:
            self._report(state)

    def _ask(self, next_trial: str) -> tuple[str, Params] | None:
        if self._is_finished:
            return None
        used = self._binding.used_ids
        own_id = f"{next_trial}_{len(used)}" if next_trial in used else next_trial
        config = call(self._say, self._searcher, "suggest", own_id)
        self._is_finished = config == Searcher.FINISHED
        if config is None or self._is_finished:
            return None
        used.add(own_id)
        return own_id, self._checked(config)

    def _checked(self, config: Any) -> Params:
        """Holds a configuration to the rules for a space, since a searcher may have a space of its own."""
        spec, place = self._job.spec, f"search_alg: {class_name(self._searcher)} suggested {config!r:.200}"
        if not (isinstance(config, dict) and config):
            raise InputError(f'{place}. Make it return the spec\'s keys, such as {{"train.lr": 1e-3}}.')
        params = {key: v.item() if isinstance(v, np.generic) else v for key, v in flatten(config).items()}
        try:
            point = spec.with_params({"sweep.space": {key: [value] for key, value in params.items()}})
            check_rules(point, Document({}))
        except InputError as error:
            raise InputError(f"{place}: {str(error).removeprefix('sweep.space: ')}") from None
        if point.max_rollout_tokens > spec.max_rollout_tokens:  # for which the prompts were given room
            raise InputError(f"{place}. List its largest objective.generation.max_new_tokens in sweep.space.")
        return params

    def _is_same(self, trial: TrialState, params: Params) -> bool:
        return trial_settings(self._job.spec, trial.params) == trial_settings(self._job.spec, params)

    def _result(self, state: TrialState) -> dict[str, Any] | None:
        result = None if state.status in ERRORS else last_result(self._job, state)
        return result and flat_result(self._job, result)

    def _report(self, state: TrialState) -> None:
        for own_id in self._binding.ids.get(state.id, []):
            call(self._say, self._searcher, "on_trial_result", own_id, self._result(state))

    def _complete(self, state: TrialState, is_evaluated: bool = False) -> None:
        if is_evaluated:
            self._report(state)
        outcome = {"result": self._result(state), "error": state.status in ERRORS}
        for own_id in self._binding.ids.pop(state.id):
            call(self._say, self._searcher, "on_trial_complete", own_id, **outcome)

    def _add_evaluated_point(self, state: TrialState) -> None:
        if not (result := self._result(state)):
            return
        metric = innermost(self._searcher).metric
        try:
            self._searcher.add_evaluated_point(dict(state.params), result[metric])
        except (NotImplementedError, TypeError, ValueError) as error:  # as for a point outside its space
            if not self._has_said_untold:
                cause = first_line(error) if str(error) else "it has no add_evaluated_point"
                self._say(f"{class_name(self._searcher)} goes on without some earlier results: {cause}.")
            self._has_said_untold = True
