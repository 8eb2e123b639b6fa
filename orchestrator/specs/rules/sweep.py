"""Rules for the `sweep` section."""

from pydantic import ValidationError

from orchestrator.specs.document import Document
from orchestrator.specs.errors import explain
from orchestrator.specs.keys import searchable, suggestion
from orchestrator.specs.rules import objective
from workers import limits
from workers.sections import LOSS
from workers.sections.sweep import Domain, Sweep, trial_count
from workers.spec import MUTUALLY_EXCLUSIVE, Spec
from workers.tasks.base import Faults


def check_sweep(spec: Spec) -> Faults:
    if not spec.sweep:
        return
    if not spec.data.evaluated:
        yield "sweep", "needs held-out rows. Set data.eval or data.eval_fraction"
    if trial_count(spec.sweep) > limits.TRIALS:
        yield "sweep", f"has more than {limits.TRIALS:,} trials, which is the limit. Lower sweep.trials"
    key, goal = "sweep.metric", spec.goal
    if goal.metric not in (names := [*spec.score_names, *spec.set_losses]):
        fix = f"Use one of {', '.join(names)}" if len(names) > 1 else "List it in eval.metrics"
        yield key, f"is {goal.metric}, which is not measured. {fix}"
    is_custom = any(metric.function for metric in spec.metrics if metric.name == goal.metric)
    if is_custom and not spec.sweep.mode:
        yield key, "is your own function, so say which way is better: set sweep.mode to max or min"
    if not is_custom and (goal.mode == "min") != (goal.metric in (LOSS, *spec.set_losses)):
        yield "sweep.mode", f"is {goal.mode}, which would pick the worst {goal.metric}. Remove it"


def check_space(spec: Spec, document: Document) -> None:
    """Raises by itself, since its messages start with `sweep.space`, not with the key at fault."""
    if not spec.sweep:
        return
    faults = []
    for key, domain in spec.sweep.space.items():
        if key not in searchable():
            fault: str | None = f"{key} cannot be searched. {suggestion(key, searchable())}"
        elif conflict := _conflict(spec, spec.sweep, key):
            fault = f"{key} cannot be searched {conflict}. Remove one."
        else:
            fault = _value_fault(spec, key, domain)
        if fault:
            faults.append((f"sweep.space.{key}", f"sweep.space: {fault}"))
    if faults:
        raise document.errors(faults)


def _conflict(spec: Spec, sweep: Sweep, key: str) -> str | None:
    """Names the setting that would leave a searched key without effect."""
    section, name, *_ = key.split(".")
    if section == "lora" and spec.lora is None:
        return "with lora: null"
    if section == "lora" and spec.model.adapter and name != "dropout":
        return "with model.adapter, which fixes it"
    usual, alternative = MUTUALLY_EXCLUSIVE.get(section, (None, None))
    if name == alternative and f"{section}.{usual}" in sweep.space:
        return f"with {section}.{usual}"
    if key == "train.epochs" and (spec.train.max_steps or "train.max_steps" in sweep.space):
        return "with train.max_steps, which decides the length"
    return None


def _value_fault(spec: Spec, key: str, domain: Domain) -> str | None:
    """Tries each listed value, or both ends of a range, in the spec."""
    for value in domain if isinstance(domain, list) else (domain.low, domain.high):
        try:
            trial = spec.with_params({key: value})
        except ValidationError as error:
            problem = explain(error)[1].partition(". ")[0]
            if isinstance(value, float) and value.is_integer() and not isinstance(domain, list):
                return f"{problem}. For whole numbers, use a list or {{int: [low, high]}}."
            return f"{problem}. Change that value."
        for other_key, fault in objective.check_keys(trial):
            return f"{other_key} {fault}."
    return None
