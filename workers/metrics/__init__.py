"""Task metrics, which are the rewards too: functions from completions to a score for each."""

import json
import re
from collections.abc import Callable
from typing import Any

from workers.metrics.numbers import last_number

# fn(prompts, completions, **columns), where `references` is one of the columns.
MetricFunction = Callable[..., Any]


def exact_match(prompts: list[str], completions: list[str], references: list[str]) -> list[bool]:
    return [found.strip() == wanted.strip() for found, wanted in zip(completions, references, strict=True)]


def numeric_match(prompts: list[str], completions: list[str], references: list[str]) -> list[bool]:
    pairs = zip(map(last_number, completions), map(last_number, references), strict=True)
    return [found is not None and found == wanted for found, wanted in pairs]


def valid_json(prompts: list[str], completions: list[str]) -> list[bool]:
    return [_is_json(completion) for completion in completions]


def regex(prompts: list[str], completions: list[str], *, pattern: str) -> list[bool]:
    return [bool(re.search(pattern, completion)) for completion in completions]


def table(
    prompts: list[str], completions: list[str], references: list[str], *, rel_tol: float = 0.1
) -> list[float]:
    from workers.metrics.tables import read_table, rms_f1, teds

    pairs = zip(map(read_table, completions), map(read_table, references), strict=True)
    return [(rms_f1(*pair, rel_tol) + teds(*pair)) / 2 if all(pair) else 0 for pair in pairs]


# Higher is better for all of these. An entry in a spec may set a keyword-only parameter.
_BUILT_IN: list[MetricFunction] = [exact_match, numeric_match, valid_json, regex, table]
METRICS = {function.__name__: function for function in _BUILT_IN}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, as JSON does
    except (ValueError, RecursionError):
        return False
    return True
