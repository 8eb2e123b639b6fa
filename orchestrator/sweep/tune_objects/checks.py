"""Refuses the Tune objects that cannot work here, before any training."""

from collections.abc import Sequence
from typing import Any

from ray.tune import Callback
from ray.tune.schedulers import (
    HyperBandScheduler,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
    ResourceChangingScheduler,
    TrialScheduler,
)
from ray.tune.search import BasicVariantGenerator, Repeater, Searcher

from orchestrator.cluster.tune_compat import pauses_instead_of_stopping
from workers.errors import InputError

__all__ = ["Callback", "Searcher", "TrialScheduler", "check_kinds"]

_STOPPING = "Use ASHAScheduler or MedianStoppingRule"
_SWAPS = "changes a trial's settings or checkpoint while it trains, and here each trial is one spec"
_REFUSED = {
    PopulationBasedTraining: f"{_SWAPS}. {_STOPPING}",
    PopulationBasedTrainingReplay: f"{_SWAPS}. {_STOPPING}",
    HyperBandScheduler: f"holds trials in Tune's own checkpoints, which these do not have. {_STOPPING}",
    ResourceChangingScheduler: "resizes trials, whose workers are sized by compute. Pass its base_scheduler",
    BasicVariantGenerator: "is no Searcher. Remove it, and set sweep.search to random or grid",
    Repeater: "repeats a configuration, which gives the same result each time. Search train.seed instead",
}


def check_kinds(search_alg: Any, scheduler: Any, callbacks: Sequence[Any]) -> None:
    if search_alg is not None:
        _check("search_alg", search_alg, Searcher, "OptunaSearch()")
        while hasattr(search_alg, "searcher"):
            _check("search_alg", search_alg := search_alg.searcher, Searcher, "OptunaSearch()")
    if scheduler is not None:
        _check("scheduler", scheduler, TrialScheduler, "MedianStoppingRule()")
        if pauses_instead_of_stopping(scheduler):
            raise InputError(
                "scheduler: with hard_stop=False, every trial would train to its end. Remove that."
            )
    for callback in callbacks:
        _check("callbacks", callback, Callback, "CSVLoggerCallback()")


def _check(argument: str, given: Any, kind: type, example: str) -> None:
    for refused, reason in _REFUSED.items():
        if isinstance(given, refused):
            raise InputError(f"{argument}: {type(given).__name__} {reason}.")
    if isinstance(given, type):
        raise InputError(f"{argument}: {given.__name__} is a class. Pass an object: {given.__name__}().")
    if not isinstance(given, kind):
        cause = f"{given!r:.60} is no {kind.__name__} of Ray Tune"
        raise InputError(f"{argument}: {cause}. Pass one, such as {example}.")
