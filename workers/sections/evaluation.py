"""The `eval` section, and the rewards and sampling settings that `objective` shares with it."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from workers.errors import nearest
from workers.metrics import METRICS
from workers.sections.base import Count, Natural, Section, Text
from workers.sections.eval_sets import EvalSets

LOSS = "eval_loss"
REWARD = "reward"  # the weighted sum of a job's rewards
METRIC_KEYS = ("eval.metrics", "objective.rewards")
PICKLE = ".pkl"  # ends the file of a function that was given as a callable
FUNCTION_FILES = (".py", PICKLE)
# A metric's name becomes a key of metrics.jsonl, a column of eval.parquet and one of a run's DataFrame.
_STEP_KEYS = {LOSS, "step", "loss", "lr", "grad_norm", "tokens", "seconds"}
_EVAL_COLUMNS = {"prompt", "earlier_messages", "reference", "answer", "nll"}
_TRIAL_COLUMNS = {"trial", "status", "steps", "parameters", "path", "gap_low", "gap_high", "tied"}


class Metric(Section):
    key: ClassVar[str] = "eval.metrics"

    name: Text
    function: Text | None = None
    pattern: Text | None = None
    rel_tol: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(include={"pattern", "rel_tol"}, exclude_none=True)

    @property
    def file(self) -> str:
        """The file that holds its function, or "" if it names none."""
        place = (self.function or "").rpartition(":")[0]
        return place if place.endswith(FUNCTION_FILES) else ""


class Reward(Metric):
    key = "objective.rewards"

    weight: float = 1.0


def _normalized(entry: Any, kind: type[Metric]) -> Any:
    """Checks an entry in any of its written forms, and returns it as a dict with a name."""
    if isinstance(entry, kind):
        return entry
    entry = {"name": entry} if isinstance(entry, str) else entry
    if not (isinstance(entry, dict) and entry.keys() & {"name", "function", "pattern"}):
        raise ValueError(f'has {entry!r}. Write a name, or {{function: "scores.py:correct"}}')
    if unknown := [key for key in entry if key not in kind.model_fields]:
        known = ", ".join(kind.model_fields)
        raise ValueError(f"has {unknown[0]}, which an entry does not take. Use {known}")
    entry = {key: value for key, value in entry.items() if value is not None}
    name = _checked_name(entry)
    if not re.fullmatch(r"\w+", str(name)) or name in _STEP_KEYS | _EVAL_COLUMNS | _TRIAL_COLUMNS:
        raise ValueError(f'cannot call a function "{name}". Give it another one-word name with name:')
    weight, tolerance = entry.get("weight", 1), entry.get("rel_tol", 1)
    if type(weight) not in (int, float) or not abs(weight) < float("inf"):
        raise ValueError(f"has the weight {weight!r}. Give a number")
    if type(tolerance) not in (int, float) or not 0 <= tolerance <= 1:
        raise ValueError(f"has rel_tol {tolerance!r}. Give a number from 0 to 1")
    if "rel_tol" in entry and (entry.get("name") != "table" or entry.keys() & {"function", "pattern"}):
        raise ValueError("has rel_tol, which only the built-in table takes. Remove it")
    return entry | {"name": name}


def _checked_name(entry: dict[str, Any]) -> Any:
    """Checks an entry's function, pattern or built-in metric, and returns the name that it goes by."""
    if (function := entry.get("function")) is not None:
        if not (isinstance(function, str) and re.fullmatch(r".+:\w+", function)):
            fix = 'Put it in a file, and write {function: "scores.py:correct"}'
            raise ValueError(f"has the function {function}, which workers could not find. {fix}")
        if "pattern" in entry:
            raise ValueError("has an entry with both a function and a pattern. Keep one")
        return entry.get("name") or function.rpartition(":")[2]
    if "pattern" in entry:
        try:
            re.compile(entry["pattern"])
        except (re.error, TypeError, OverflowError) as error:
            raise ValueError(f"has a pattern that is no regular expression ({error}). Correct it") from None
        if str(name := entry.get("name", "regex")) in METRICS.keys() - {"regex"}:
            raise ValueError(f"has a pattern, which {name} does not take. Remove one of them")
        return name
    if str(name := entry.get("name")) not in METRICS:
        hint = nearest(str(name), METRICS) or f"one of {', '.join(METRICS)}, or {{function: …}}"
        raise ValueError(f'has "{name}", which is not built in. Use {hint}')
    if name == "regex":
        raise ValueError("has regex without a pattern. Write {name: regex, pattern: '^\\d+$'}")
    return name


def _distinct(metrics: list[Metric]) -> list[Metric]:
    names = [metric.name for metric in metrics]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"has {twice[0]} twice. Remove one, or give it another name")
    return metrics


class Generation(Section):
    max_new_tokens: Count = 256


_WrittenMetric = Annotated[Metric, BeforeValidator(lambda entry: _normalized(entry, Metric))]
_WrittenReward = Annotated[Reward, BeforeValidator(lambda entry: _normalized(entry, Reward))]
Metrics = Annotated[list[_WrittenMetric], AfterValidator(_distinct)]
Rewards = Annotated[list[_WrittenReward], AfterValidator(_distinct)]


class Sampling(Section):
    temperature: Annotated[float, Field(ge=0.001)] = 0.7
    max_new_tokens: Count = 512


class Eval(Section):
    metrics: Metrics = Field(default=[])
    sets: EvalSets = Field(default={})
    samples: Natural = 3
    generation: Generation = Generation()
