"""The `eval` section, and the score that trials are ranked by."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from workers.errors import nearest
from workers.metrics import METRICS
from workers.spec.sections import Count, Natural, Section, Text

LOSS = "eval_loss"
# A metric's name is a key in metrics.jsonl, and a column of eval.parquet and of a run's DataFrame.
_TAKEN = {
    LOSS,
    "step",
    "loss",
    "lr",
    "grad_norm",
    "tokens",
    "seconds",
    "prompt",
    "reference",
    "answer",
    "nll",
}
_TAKEN |= {"trial", "status", "steps", "parameters", "path", "gap_low", "gap_high", "tied"}


class Metric(Section):
    name: Text
    function: Text | None = None


def _written_metric(entry: Any) -> Any:
    if callable(entry):
        entry = {"function": entry}
    entry = {"name": entry} if isinstance(entry, str) else entry
    if not (isinstance(entry, dict) and entry and entry.keys() <= {"name", "function"}):
        raise ValueError(f'has {entry!r}. Write a name, or {{function: "scores.py:correct"}}')
    name, function = entry.get("name"), entry.get("function")
    if function is None:
        if str(name) not in METRICS:
            hint = nearest(str(name), METRICS) or f"one of {', '.join(METRICS)}, or {{function: …}}"
            raise ValueError(f'has "{name}", which is not built in. Use {hint}')
        return entry
    if not (isinstance(function, str) and re.fullmatch(r".+:\w+", function)):
        raise ValueError(
            f"has the function {getattr(function, '__name__', function)}, which workers could not find. "
            'Put it in a file, and write {function: "scores.py:correct"}'
        )
    name = name or function.rpartition(":")[2]
    if not re.fullmatch(r"\w+", str(name)) or name in _TAKEN or name in METRICS:
        raise ValueError(f'cannot call a function "{name}". Give it another one-word name with name:')
    return {"name": name, "function": function}


def _distinct(metrics: list[Metric]) -> list[Metric]:
    names = [metric.name for metric in metrics]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"has {twice[0]} twice. Remove one, or give it another name")
    return metrics


class Generation(Section):
    max_new_tokens: Count = 256


Metrics = Annotated[list[Annotated[Metric, BeforeValidator(_written_metric)]], AfterValidator(_distinct)]


class Eval(Section):
    metrics: Metrics = Field(default=[])
    samples: Natural = 3
    generation: Generation = Generation()


@dataclass(frozen=True)
class Goal:
    """What makes one evaluation better than another."""

    metric: str = LOSS
    mode: str = "min"

    @property
    def sign(self) -> int:
        return 1 if self.mode == "min" else -1

    def cost(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """Lower is better. Task metrics often tie, and then the loss decides."""
        return self.sign * scores[self.metric], scores[LOSS]
