"""Searchers, schedulers and callbacks as users write them."""

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher


class Listed(Searcher):
    """Suggests these configurations in turn."""

    def __init__(self, *configs):
        super().__init__()
        self.configs, self.completed = list(configs), []

    def suggest(self, trial_id):
        return self.configs.pop(0) if self.configs else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completed.append((trial_id, result and result[self.metric], error))


class StopsSlowRates(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.STOP if trial.config["train.lr"] < 1e-3 else self.CONTINUE


class Events(tune.Callback):
    def __init__(self):
        self.events, self.results = [], []

    def on_trial_start(self, iteration, trials, trial, **info):
        self.events.append(f"start {trial}")

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append(result)
        print(f"{trial} is at step {result['step']}")

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.events.append(f"complete {trial}")

    def on_trial_error(self, iteration, trials, trial, **info):
        self.events.append(f"error {trial}")

    def on_experiment_end(self, trials, **info):
        self.events.append(f"end of {len(trials)}")
