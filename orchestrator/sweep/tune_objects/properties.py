"""Gives a searcher or a scheduler the spec's space, and its metric and mode where the object has none."""

from typing import Any

from ray import tune
from ray.tune.result import DEFAULT_METRIC

from orchestrator.cluster import tune_compat
from orchestrator.sweep.search import trial_settings
from orchestrator.sweep.tune_objects.binding import Binding, bind, binding_of, class_name, innermost
from orchestrator.sweep.tune_objects.results import TIME_ATTRS, TRAINING_SCORES
from workers.errors import InputError, first_line
from workers.sections import LOSS, Params, Range, Sweep
from workers.sections.base import as_list
from workers.spec import Spec


def set_up_scheduler(scheduler: Any, spec: Spec) -> None:
    if (time_attr := tune_compat.time_attr_of(scheduler)) not in (None, *TIME_ATTRS):
        cause = f'has time_attr="{time_attr}", which results do not have'
        raise InputError(f"scheduler: {class_name(scheduler)} {cause}. Use one of {', '.join(TIME_ATTRS)}.")
    if _is_set_up("scheduler", scheduler, spec.goal):
        return
    own_metric, own_mode = scheduler.metric, tune_compat.mode_of(scheduler)
    metric, mode = _goal("scheduler", scheduler, own_metric, own_mode, spec)
    scheduler.set_search_properties(None if own_metric else metric, None if own_mode else mode)
    bind(scheduler, Binding(spec.goal))


def set_up_searcher(searcher: Any, spec: Spec) -> bool:
    """Returns whether it searches the spec's space, and not one of its own."""
    assert spec.sweep
    properties = spec.goal, spec.sweep.space
    if binding := _is_set_up("search_alg", searcher, properties):
        return binding.has_our_space
    inner = innermost(searcher)
    metric, mode = _goal("search_alg", searcher, inner.metric, inner.mode, spec)
    given = tune_compat.points_to_evaluate(inner)
    if given and not tune_compat.has_own_space(inner):
        tune_compat.set_points_to_evaluate(inner, [_whole_point(point, spec, spec.sweep) for point in given])
    space = {key: _tune_domain(domain) for key, domain in spec.sweep.space.items()}
    try:
        has_our_space = bool(searcher.set_search_properties(metric, mode, space))
    except (TypeError, ValueError) as error:
        cause = f"{class_name(searcher)} cannot search sweep.space ({first_line(error)})"
        raise InputError(f"search_alg: {cause}. Change the space or the searcher.") from None
    if (inner.metric, inner.mode) != (metric, mode) and not tune_compat.set_goal(inner, metric, mode):
        fix = f'Give it metric="{metric}", mode="{mode}"'
        raise InputError(f"search_alg: {class_name(searcher)} has its own space, but no mode. {fix}.")
    bind(searcher, Binding(properties, has_our_space))
    return has_our_space


def _is_set_up(argument: str, tune_object: Any, properties: Any) -> Binding | None:
    if (binding := binding_of(tune_object)) and binding.properties != properties:
        cause = f"this {class_name(tune_object)} was set up for another space or metric"
        raise InputError(f"{argument}: {cause}. Make a new one.")
    return binding


def _goal(argument: str, tune_object: Any, metric: Any, mode: Any, spec: Spec) -> tuple[Any, Any]:
    """Completes the object's own metric and mode. A multi-objective searcher has lists of them."""
    place = f"{argument}: {class_name(tune_object)}"
    if metric in (None, DEFAULT_METRIC, spec.goal.metric):
        return spec.goal.metric, mode or spec.goal.mode
    known = [*spec.score_names, *spec.set_losses, *TRAINING_SCORES]
    if unknown := [name for name in as_list(metric) if name not in known]:
        raise InputError(
            f'{place} has metric="{unknown[0]}", which is not measured. Use one of {", ".join(known)}.'
        )
    if mode:
        return metric, mode
    if isinstance(metric, list) or any(own.function for own in spec.metrics if own.name == metric):
        raise InputError(f'{place} has its own metric, but no mode. Give it mode="max" or mode="min".')
    return metric, "min" if metric in (LOSS, *spec.set_losses, *TRAINING_SCORES) else "max"


def _tune_domain(domain: list[Any] | Range) -> Any:
    if isinstance(domain, list):
        return tune.choice(domain)
    if domain.scale == "int":
        return tune.randint(int(domain.low), int(domain.high) + 1)
    return (tune.loguniform if domain.scale == "log" else tune.uniform)(domain.low, domain.high)


def _whole_point(point: Params, spec: Spec, sweep: Sweep) -> Params:
    """Gives the keys that a point leaves out the spec's own value, or else the middle of their domain."""
    for key, value in point.items():
        if key not in sweep.space or not _contains(sweep.space[key], value):
            cause = f"points_to_evaluate has {key}: {value!r}, which is outside sweep.space"
            raise InputError(f"search_alg: {cause}. Add it to the space, or change the point.")
    own = trial_settings(spec, {})
    usual = {
        key: own[key] if key in own and _contains(domain, own[key]) else _middle(domain)
        for key, domain in sweep.space.items()
    }
    return usual | point


def _contains(domain: list[Any] | Range, value: Any) -> bool:
    if isinstance(domain, list):
        return value in domain
    return (
        isinstance(value, int if domain.scale == "int" else int | float)
        and domain.low <= value <= domain.high
    )


def _middle(domain: list[Any] | Range) -> Any:
    if isinstance(domain, list):
        return domain[len(domain) // 2]
    low, high = domain.low, domain.high
    return {"int": (low + high) // 2, "uniform": (low + high) / 2, "log": abs(low * high) ** 0.5}[
        domain.scale
    ]
