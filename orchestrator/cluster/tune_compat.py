"""Every use of the internals of Tune's searchers, schedulers and trials. See test_tune_objects.py."""

from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch


class StubTrial(Trial):
    """A trial that no `Tuner` runs. Loggers write to its folder."""

    def __init__(self, trial_id: str, config: dict[str, Any], folder: Path, experiment: str) -> None:
        super().__init__(
            experiment,
            config=config,
            trial_id=trial_id,
            evaluated_params=config,
            trial_name_creator=lambda trial: str(trial.trial_id),
            stub=True,
        )
        self._folder = folder

    # Schedulers keep results by trial, and a resumed sweep makes its trials anew.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, StubTrial) and self._folder == other._folder

    def __hash__(self) -> int:
        return hash(self._folder)

    @property
    def local_path(self) -> str:
        return str(self._folder)

    path = local_path

    @property
    def local_experiment_path(self) -> str:
        return str(self._folder.parent)

    @property
    def experiment_dir_name(self) -> str:
        return str(self.trainable_name)

    def init_local_path(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)


def mode_of(scheduler: Any) -> Any:
    return getattr(scheduler, "_mode", None)


def time_attr_of(scheduler: Any) -> Any:
    return getattr(scheduler, "_time_attr", None)


def pauses_instead_of_stopping(scheduler: Any) -> bool:
    return getattr(scheduler, "_hard_stop", True) is False


def points_to_evaluate(searcher: Any) -> list[Any]:
    return list(getattr(searcher, "_points_to_evaluate", None) or [])


def set_points_to_evaluate(searcher: Any, points: list[Any]) -> None:
    searcher._points_to_evaluate = points


def set_goal(searcher: Any, metric: Any, mode: Any) -> bool:
    """Gives a searcher that has its own space a metric and a mode, unless it is too late for that."""
    setter = type(searcher).set_search_properties
    is_built_in = setter is not Searcher.set_search_properties and setter.__module__.startswith("ray.")
    if is_built_in and searcher.mode is None:  # so it has set itself up to maximise
        if not isinstance(searcher, OptunaSearch) or searcher._storage:  # a stored study keeps its direction
            return False
        searcher._metric = metric
        searcher._setup_study(mode)
    searcher._metric, searcher._mode = metric, mode
    return True


def has_own_space(searcher: Any) -> bool:
    return bool(getattr(searcher, "_space", None))
