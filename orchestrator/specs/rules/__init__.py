"""Rules that span several keys. Each is a generator of `(key, message)`, and all are reported at once."""

from orchestrator.specs.document import Document
from orchestrator.specs.rules import compute, data, model, objective, outputs, sweep
from workers.spec import Spec

_RULES = (
    outputs.check_outputs,
    model.check_model,
    objective.check_keys,
    model.check_vision,
    objective.check_metrics,
    sweep.check_sweep,
    data.check_data,
    data.check_sets,
    compute.check_compute,
)


def check_rules(spec: Spec, document: Document) -> None:
    document.raise_all(fault for rule in _RULES for fault in rule(spec))
    sweep.check_space(spec, document)
