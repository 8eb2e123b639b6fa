"""The next configuration to try, as a pure function of the trials so far.

A searcher with no state of its own knows after a restart all that it knew before.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.run_folder.journal import TrialState
from workers.sections import LOSS, Params, Range, Sweep
from workers.sections.sweep import trial_count, trial_limit
from workers.spec import Spec, flatten
from workers.storage import digest

_TPE_DRAWS = 8  # before a repeating TPE gives way to chance
_RANDOM_DRAWS = 64  # before chance gives way to walking the grid


def propose(spec: Spec, trials: list[TrialState]) -> Params | None:
    """A configuration that no trial has had, or None if the sweep is complete."""
    sweep = spec.sweep
    if sweep is None:
        return None if trials else {}
    if len(trials) >= trial_limit(sweep):
        return None
    tried = [_settings(spec, trial.params) for trial in trials]
    for params in SEARCHES[sweep.search](spec, sweep, trials):
        if _settings(spec, params) not in tried:
            return params
    return None


def _settings(spec: Spec, params: Params) -> Params:
    """With the spec's own values filled in, since older trials may predate a key of the space."""
    trial = spec.with_params(params)
    settings = flatten(trial.model_dump(include={"lora", "objective", "train"}))
    if lora := trial.lora:  # however alpha was given
        ratio = lora.alpha_ratio or lora.effective_alpha / lora.r
        settings |= {"lora.alpha": lora.effective_alpha, "lora.alpha_ratio": ratio}
    return settings


def _grid(spec: Spec, sweep: Sweep, trials: list[TrialState]) -> Iterator[Params]:
    for values in itertools.product(*(sweep.choices(key) or [] for key in sweep.space)):
        yield dict(zip(sweep.space, values, strict=True))


def _random(spec: Spec, sweep: Sweep, trials: list[TrialState]) -> Iterator[Params]:
    from optuna.samplers import RandomSampler

    for draw in range(_RANDOM_DRAWS):
        yield _ask(spec, sweep, [], RandomSampler(seed=_seed(spec, len(trials), draw)))
    yield from _grid(spec, sweep, trials)


def _tpe(spec: Spec, sweep: Sweep, trials: list[TrialState]) -> Iterator[Params]:
    from optuna.samplers import TPESampler

    # With Optuna's ten random trials to start, a small sweep would never learn from its results.
    startup = min(10, max(3, trial_count(sweep) // 3))
    if len(trials) < startup:
        yield _spread_out(spec, sweep, len(trials), startup)
    for draw in range(_TPE_DRAWS):
        sampler = TPESampler(seed=_seed(spec, len(trials), draw), n_startup_trials=startup)
        yield _ask(spec, sweep, trials, sampler)
    yield from _random(spec, sweep, trials)


def _spread_out(spec: Spec, sweep: Sweep, index: int, count: int) -> Params:
    """Point `index` of a Latin hypercube. A few purely random points often share a rank or a rate."""
    params = {}
    for key, domain in sweep.space.items():
        strata = sorted(range(count), key=lambda stratum: digest([spec.train.seed, key, stratum]))
        share = (strata[index] + 0.5) / count
        if choices := sweep.choices(key):
            params[key] = choices[int(share * len(choices))]
        elif isinstance(domain, Range):
            low, high = domain.low, domain.high
            params[key] = _value(
                domain, low * (high / low) ** share if domain.scale == "log" else low + (high - low) * share
            )
    return params


SEARCHES: dict[str, Callable[[Spec, Sweep, list[TrialState]], Iterator[Params]]] = {
    "grid": _grid,
    "random": _random,
    "tpe": _tpe,
}


def _seed(spec: Spec, index: int, draw: int) -> int:
    return int(digest([spec.train.seed, index, draw])[:8], 16)


def _ask(spec: Spec, sweep: Sweep, trials: list[TrialState], sampler: Any) -> Params:
    """Asks a fresh study that has been told of `trials`. Lists are searched by index."""
    import optuna
    from optuna.trial import TrialState as State

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {key: _distribution(domain) for key, domain in sweep.space.items()}
    study = optuna.create_study(sampler=sampler)
    for trial in trials:
        point, score = _point(sweep, _settings(spec, trial.params)), trial.cost(spec)
        if point is None or trial.status == "running":
            continue
        # A stopped trial's score is not comparable with a whole one's; TPE ranks it below them all.
        outcome: dict[str, Any] = {"state": State.PRUNED}
        if trial.status == "finished":
            outcome = {"value": score}
        elif trial.status == "stopped":
            # By rung and not by step, because trials may differ in length.
            rung = sum(LOSS in record for record in trial.history)
            outcome["intermediate_values"] = {rung: score}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=space, **outcome))
    drawn = study.ask(space).params
    return {key: _value(domain, drawn[key]) for key, domain in sweep.space.items()}


def _distribution(domain: list[Any] | Range) -> Any:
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
    """Where a trial lies in today's space; None if outside it."""
    point: Params = {}
    for key, domain in sweep.space.items():
        value = settings.get(key)
        if isinstance(domain, list) and value in domain:
            point[key] = domain.index(value)
        elif (
            isinstance(domain, Range)
            and isinstance(value, int | float)
            and domain.low <= value <= domain.high
        ):
            if domain.scale == "int" and value != int(value):
                return None
            point[key] = value
        else:
            return None
    return point
