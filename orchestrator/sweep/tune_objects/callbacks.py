"""Calls the user's callbacks as Tune would, for what happens in this call of `run`."""

from collections.abc import Sequence
from typing import Any

from ray.tune.experiment import Trial

from orchestrator.sweep.tune_objects.results import Result, Say, call


class CallbackRelay:
    def __init__(self, callbacks: Sequence[Any], trials: list[Trial], say: Say) -> None:
        """`trials` is all of the run's, and grows with it."""
        self._callbacks, self._trials, self._say = callbacks, trials, say
        self._iteration = 0  # of Tune's loop
        self._open: list[Trial] = []  # started, and neither complete nor failed

    def setup(self, trials: int) -> None:
        for callback in self._callbacks:
            call(self._say, callback, "setup", stop=None, num_samples=trials, total_num_samples=trials)

    def on_step(self, method: str, iteration: int) -> None:
        self._iteration = iteration
        self._each(method)

    def on_start(self, trial: Trial) -> None:
        """A trial that goes on after a pause does not start again."""
        if self._callbacks and trial not in self._open:
            trial.init_local_path()
            self._open.append(trial)
            self._each("on_trial_start", trial=trial)

    def on_result(self, trial: Trial, result: Result) -> None:
        self._each("on_trial_result", trial=trial, result=dict(result))

    def on_end(self, trial: Trial) -> None:
        if trial in self._open:
            self._open.remove(trial)
            self._each("on_trial_error" if trial.status == Trial.ERROR else "on_trial_complete", trial=trial)

    def on_experiment_end(self) -> None:
        for trial in [trial for trial in self._open if trial.status == Trial.PAUSED]:
            trial.set_status(Trial.TERMINATED)
            self.on_end(trial)
        for callback in self._callbacks:
            call(self._say, callback, "on_experiment_end", trials=self._trials)

    def _each(self, method: str, **keywords: Any) -> None:
        for callback in self._callbacks:
            call(self._say, callback, method, iteration=self._iteration, trials=self._trials, **keywords)
