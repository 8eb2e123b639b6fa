"""The metrics that score both models, and the score that decides between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.inference.comparison.sides import Sides
from orchestrator.run_folder.fingerprint import code_digest
from workers.errors import InputError
from workers.metrics.classification import ACCURACY
from workers.sections import LOSS, Metric
from workers.spec import Goal, Spec

BITS_PER_BYTE = "bits_per_byte"
LOSSES = (LOSS, BITS_PER_BYTE)


def with_shared_metrics(specs: Sequence[Spec]) -> list[Spec]:
    """Gives both specs the metrics and rewards of either, and the larger limit on an answer's length."""
    found: dict[str, dict[str, Metric]] = {}  # by name, then by side
    for label, spec in zip("ab", specs, strict=True):
        for metric in spec.metrics:
            found.setdefault(metric.name, {})[label] = metric
    entries = [entry for _, by_side in sorted(found.items()) for entry in _entries(by_side)]
    generating = [spec for spec in specs if not spec.dataset_type.has_labels] or specs
    limit = max(spec.eval.generation.max_new_tokens for spec in generating)
    changes = {
        "eval.metrics": [entry for entry in entries if "weight" not in entry],
        "objective.rewards": [entry for entry in entries if "weight" in entry],
        "eval.generation.max_new_tokens": limit,
    }
    return [spec.with_params(changes) for spec in specs]


def has_same_rewards(specs: Sequence[Spec]) -> bool:
    """Whether the weighted sum of all rewards is the `reward` of each run that has one."""
    sums = [
        {(reward.name, _definition(reward), reward.weight) for reward in spec.objective.rewards}
        for spec in specs
        if spec.objective.rewards
    ]
    return all(own == sums[0] for own in sums)


def _entries(by_side: dict[str, Metric]) -> list[dict[str, Any]]:
    """One name may stand for two functions. Both then score both models, as name_a and name_b."""
    if len({_definition(metric) for metric in by_side.values()}) == 1:
        return [
            max(by_side.values(), key=lambda metric: getattr(metric, "weight", -float("inf"))).model_dump()
        ]
    if not any(metric.function or metric.pattern for metric in by_side.values()):
        # A built-in metric keeps its name, so one of the two tolerances must do.
        return [
            min(by_side.values(), key=lambda metric: (metric.rel_tol is None, metric.rel_tol)).model_dump()
        ]
    return [
        metric.model_dump()
        | ({"name": f"{metric.name}_{label}"} if metric.function or metric.pattern else {})
        for label, metric in by_side.items()
    ]


def _definition(metric: Metric) -> tuple[Any, ...]:
    """A copy of a function's file, as in another folder of a project, is the same function."""
    function = metric.function
    if function and Path(metric.file).is_file():
        function = code_digest(metric.file) + function.removeprefix(metric.file)
    return function, metric.pattern, metric.rel_tol


def deciding_goal(sides: Sides, names: list[str], chosen: str | None) -> Goal:
    """Takes the score that ranked the runs' trials. A task metric or accuracy goes before the loss."""
    goals = {side.source.origin.spec.goal for side in sides if side.source.origin}
    own = sorted((goal for goal in goals if goal.metric != LOSS), key=lambda goal: (goal.metric, goal.mode))
    own = [goal for goal in own if goal.metric in names]
    if chosen is not None and chosen not in names:
        raise InputError(
            f'metric is "{chosen}", which these two are not scored by. Use one of: {", ".join(names)}.'
        )
    usual = ACCURACY if ACCURACY in names and any(side.source.saved.labels for side in sides) else names[0]
    metric = chosen or (own[0].metric if own else usual)
    mode = next((goal.mode for goal in own if goal.metric == metric), "min" if metric in LOSSES else "max")
    return Goal(metric, mode)
