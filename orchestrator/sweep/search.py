"""The next configuration to try, as a pure function of the trials so far.

A searcher with no state of its own knows after a restart all that it knew before.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.run_folder.journal import TrialState
from workers.sections import LOSS, Params, Range, Sweep
from workers.sections.sweep import trial_count, trial_limit
from workers.spec import Spec, flatten
from workers.storage import digest

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

_TPE_DRAWS = 8  # before a repeating TPE gives way to random search
_RANDOM_DRAWS = 64  # before random search gives way to the grid


def propose(spec: Spec, trials: list[TrialState]) -> Params | None:
    """Returns a configuration that no trial has had, or None if the sweep is complete."""
    sweep = spec.sweep
    if sweep is None:
        return None if trials else {}
    if len(trials) >= trial_limit(sweep):
        return None
    tried = [trial_settings(spec, trial.params) for trial in trials]
    candidates = SEARCHES[sweep.search](spec, sweep, trials)
    return next((params for params in candidates if trial_settings(spec, params) not in tried), None)


def trial_settings(spec: Spec, params: Params) -> Params:
    """Fills in the spec's own values, since older trials may predate a key of the space."""
    trial = spec.with_params(params)
    settings = flatten(trial.model_dump(include={"lora", "objective", "train"}))
    if lora := trial.lora:  # however alpha was given
        ratio = lora.alpha_ratio or lora.effective_alpha / lora.r
        settings |= {"lora.alpha": lora.effective_alpha, "lora.alpha_ratio": ratio}
    return settings


def grid(sweep: Sweep) -> Iterator[Params]:
    """Yields each point, the last key changing fastest. `itertools.product` would store a whole range."""

    def points(keys: list[str]) -> Iterator[Params]:
        for value in sweep.choices(keys[0]) or []:
            yield from ({keys[0]: value} | rest for rest in (points(keys[1:]) if keys[1:] else [{}]))

    return points(list(sweep.space))


def _grid(spec: Spec, sweep: Sweep, trials: list[TrialState]) -> Iterator[Params]:
    return grid(sweep)


def _random(spec: Spec, sweep: Sweep, trials: list[TrialState]) -> Iterator[Params]:
    from optuna.samplers import RandomSampler

    for draw in range(_RANDOM_DRAWS):
        yield _ask(spec, sweep, [], RandomSampler(seed=_seed(spec, len(trials), draw)))
    yield from grid(sweep)


def _tpe(spec: Spec, sweep: Sweep, trials: list[TrialState]) -> Iterator[Params]:
    from optuna.samplers import TPESampler

    # With Optuna's ten random trials to start, a small sweep would never learn from its results.
    startup = min(10, max(3, trial_count(sweep) // 3))
    if len(trials) < startup:
        yield _latin_hypercube(spec, sweep, len(trials), startup)
    for draw in range(_TPE_DRAWS):
        sampler = TPESampler(seed=_seed(spec, len(trials), draw), n_startup_trials=startup)
        yield _ask(spec, sweep, trials, sampler)
    yield from _random(spec, sweep, trials)


def _latin_hypercube(spec: Spec, sweep: Sweep, index: int, count: int) -> Params:
    """Returns point `index` of `count`. A few purely random points often share a rank or learning rate."""
    params = {}
    for key, domain in sweep.space.items():
        strata = sorted(range(count), key=lambda stratum: digest([spec.train.seed, key, stratum]))
        quantile = (strata[index] + 0.5) / count
        if choices := sweep.choices(key):
            params[key] = choices[int(quantile * len(choices))]
        elif isinstance(domain, Range):
            low, high = domain.low, domain.high
            value = low * (high / low) ** quantile if domain.scale == "log" else low + (high - low) * quantile
            params[key] = _value(domain, value)
    return params


SEARCHES = {"grid": _grid, "random": _random, "tpe": _tpe}  # each yields candidates, best first


def _seed(spec: Spec, index: int, draw: int) -> int:
    return int(digest([spec.train.seed, index, draw])[:8], 16)


def _ask(spec: Spec, sweep: Sweep, trials: list[TrialState], sampler: "BaseSampler") -> Params:
    """Asks a fresh study that has been told of `trials`. Lists are searched by index."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {key: _distribution(domain) for key, domain in sweep.space.items()}
    study = optuna.create_study(sampler=sampler)
    for trial in trials:
        point, score = _point(sweep, trial_settings(spec, trial.params)), trial.cost(spec)
        if point is None or trial.status == "running":
            continue
        # A stopped trial's score is not comparable with a whole one's; TPE ranks it below them all.
        outcome: dict[str, Any] = {"state": optuna.trial.TrialState.PRUNED}
        if trial.status == "finished":
            outcome = {"value": score}
        elif trial.status == "stopped":
            # By rung and not by step, because trials may differ in length.
            rung = sum(LOSS in record for record in trial.history)
            outcome["intermediate_values"] = {rung: score}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=space, **outcome))
    drawn = study.ask(space).params
    return {key: _value(domain, drawn[key]) for key, domain in sweep.space.items()}


def _distribution(domain: list[Any] | Range) -> "BaseDistribution":
    from optuna import distributions

    if isinstance(domain, list):
        return distributions.CategoricalDistribution(list(range(len(domain))))
    if domain.scale == "int":
        return distributions.IntDistribution(int(domain.low), int(domain.high))
    return distributions.FloatDistribution(domain.low, domain.high, log=domain.scale == "log")


def _value(domain: list[Any] | Range, drawn: Any) -> Any:
    if isinstance(domain, list):
        return domain[drawn]
    # Three digits, so that the value on the leaderboard is the one that was trained.
    return drawn if domain.scale == "int" else min(max(float(f"{drawn:.3g}"), domain.low), domain.high)


def _point(sweep: Sweep, settings: Params) -> Params | None:
    """Locates a trial in the present search space; None if it lies outside."""
    point: Params = {}
    for key, domain in sweep.space.items():
        value: Any = settings.get(key)
        if isinstance(domain, list):
            if value in domain:
                point[key] = domain.index(value)
        elif isinstance(value, int | float):
            is_valid = domain.scale != "int" or float(value).is_integer()
            if is_valid and domain.low <= value <= domain.high:
                point[key] = value
    return point if len(point) == len(sweep.space) else None
