"""Task metrics: functions from generated answers to a score for each. A new one is a table entry."""

import importlib
import inspect
import json
import math
import re
import runpy
import traceback
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from workers.errors import InputError, nearest

# fn(prompts, completions, **columns), where `references` is one of the columns.
MetricFunction = Callable[..., Any]

# A minus sign counts unless it follows a word or a bracket, as in "10-3".
_NUMBER = re.compile(r"(?:(?<![\w)])(-)[$€£]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact_match(prompts: list[str], completions: list[str], references: list[str]) -> list[bool]:
    return [one.strip() == other.strip() for one, other in zip(completions, references, strict=True)]


def numeric_match(prompts: list[str], completions: list[str], references: list[str]) -> list[bool]:
    pairs = zip(map(_last_number, completions), map(_last_number, references), strict=True)
    return [found is not None and found == wanted for found, wanted in pairs]


def valid_json(prompts: list[str], completions: list[str]) -> list[bool]:
    return [_is_json(completion) for completion in completions]


# Higher is better for all of these.
METRICS: dict[str, MetricFunction] = {
    "exact_match": exact_match,
    "numeric_match": numeric_match,
    "valid_json": valid_json,
}


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal("".join(numbers[-1]).replace(",", "")) if numbers else None


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, as JSON does
    except (ValueError, RecursionError):
        return False
    return True


def load_metric(name: str, function: str | None) -> MetricFunction:
    """A built-in metric, or the user's, given as `file.py:name` or `module:name`."""
    if function is None:
        return METRICS[name]
    source, _, attribute = function.rpartition(":")
    try:
        found = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:
        raise InputError(f"eval.metrics: cannot load {source} ({_described(error)}). Correct it.") from None
    functions: dict[str, MetricFunction] = {key: value for key, value in found.items() if callable(value)}
    if attribute not in functions:
        match = nearest(attribute, functions)
        fix = f"Did you mean {match}?" if match else "Define it there."
        raise InputError(f"eval.metrics: {source} has no function {attribute}. {fix}")
    return functions[attribute]


def apply_metric(
    name: str, function: MetricFunction, prompts: list[str], answers: list[str], columns: dict[str, list[Any]]
) -> list[float]:
    """A finite score for each answer. The function gets the columns that it has parameters for."""
    lists = columns | {"prompts": list(prompts), "completions": list(answers)}
    try:
        scores = list(_call(function, lists))
    except Exception as error:
        raise InputError(
            f"eval.metrics: {name} failed ({_described(error)}). It may take the lists {', '.join(lists)} "
            "by name, and must return a list of numbers."
        ) from None
    if len(scores) != len(answers):
        raise InputError(
            f"eval.metrics: {name} gave {len(scores)} scores for {len(answers)} answers. Return one for each."
        )
    for prompt, score in zip(prompts, scores, strict=True):
        if not (hasattr(score, "__float__") and math.isfinite(score)):
            raise InputError(
                f"eval.metrics: {name} gave {score!r} for the prompt {prompt[:60]!r}. Return a finite number."
            )
    return [float(score) for score in scores]


def _call(function: MetricFunction, lists: dict[str, list[Any]]) -> Any:
    """By name. Only a function that has its own names for prompts and completions gets those by position."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = {name: values for name, values in lists.items() if takes_all or name in parameters}
    first_two = [name for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD][:2]
    if (
        not first_two
        or "completions" in parameters
        or "references" in first_two
        or "prompts" in first_two[1:]
    ):
        return function(**wanted)
    rest = {name: wanted[name] for name in wanted.keys() - {"prompts", "completions", *first_two}}
    return function(lists["prompts"], lists["completions"], **rest)


def _described(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = next((f"{f.filename} line {f.lineno}: " for f in frames if "<frozen" not in f.filename), "")
    return f"{place}{type(error).__name__}: {' '.join(str(error).split())}"
