"""Rules that span several keys. Each is a generator of `(key, message)`, and the first fault is reported."""

from orchestrator.specs.document import Document
from orchestrator.specs.rules import compute, data, model, objective, outputs, sweep
from workers.spec import Spec

_RULES = (
    outputs.check_output,
    model.check_init,
    model.check_files,
    objective.check_keys,
    data.check_task_options,
    sweep.check_trials,
    outputs.check_tracking,
    outputs.check_hub,
    model.check_vision,
    objective.check_metrics,
    sweep.check_goal,
    data.check_entries,
    compute.check_placement,
    compute.check_bitsandbytes,
)


def check_rules(spec: Spec, document: Document) -> None:
    for rule in _RULES:
        document.raise_first(rule(spec))
    sweep.check_space(spec, document)
