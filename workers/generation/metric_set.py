"""Scores completions with a job's metrics and rewards, and says which row a fault belongs to."""

import copy
import importlib
import inspect
import math
import pickle
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from workers.data.example import Example
from workers.errors import InputError, StoreError, nearest
from workers.metrics import METRICS, MetricFunction
from workers.sections import REWARD, Metric, Reward
from workers.sections.evaluation import PICKLE
from workers.storage import opened

_MetricArguments = dict[str, list[Any]]  # the keyword arguments that a metric's function may take


class MetricSet:
    """A job's metrics and rewards. Making one loads the user's functions."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = {metric.name: _LoadedMetric(metric, _load(metric)) for metric in metrics}
        self._weights = {metric.name: metric.weight for metric in metrics if isinstance(metric, Reward)}

    def check(self, examples: list[Example]) -> None:
        """Raises if an example lacks the reference that a built-in metric compares with."""
        for metric in self._metrics.values():
            metric.check(examples)

    def scores(
        self,
        examples: list[Example],
        completions: list[str],
        only_rewards: bool = False,
        answers: Sequence[tuple[str, str]] = (),
    ) -> dict[str, list[float]]:
        """Gives each completion a finite score, by name. `REWARD` is the weighted sum of any rewards.

        `answers` are each completion and its reference without their reasoning. The built-in metrics judge
        those, but a pattern or a user's function may be about the reasoning too.
        """
        scores = {}
        for name in self._weights if only_rewards else self._metrics:
            loaded, rows, texts = self._metrics[name], examples, completions
            if answers and not (loaded.metric.function or loaded.metric.pattern):
                pairs = zip(examples, answers, strict=True)
                rows = [replace(example, reply=wanted or example.reply) for example, (_, wanted) in pairs]
                texts = [found for found, _ in answers]
            scores[name] = loaded.scores(rows, texts)
        if self._weights:
            places = range(len(completions))
            scores[REWARD] = [sum(scores[name][at] * w for name, w in self._weights.items()) for at in places]
        return scores


@dataclass(frozen=True)
class _LoadedMetric:
    metric: Metric
    function: MetricFunction

    def check(self, examples: list[Example]) -> None:
        if self.metric.function or "references" not in inspect.signature(self.function).parameters:
            return
        if missing := [example for example in examples if not example.reply]:
            raise self._error(
                f"compares with a reference, and {_row_name(missing[0])} has none. "
                "Add one, and name it in data.columns.completion"
            )

    def scores(self, examples: list[Example], completions: list[str]) -> list[float]:
        self.check(examples)
        names = dict.fromkeys(name for example in examples for name in example.columns)
        lists = {name: [example.columns.get(name) for example in examples] for name in names}
        lists["references"] = [example.reply for example in examples]
        lists["prompts"] = [example.prompt for example in examples]
        lists["completions"] = list(completions)
        failure = None
        try:
            scores = list(self._call(copy.deepcopy(lists)))
        except (Exception, SystemExit) as error:  # a reward may run code that the model wrote
            failure = self._failure(error, examples, lists)
            if _is_outage(error):
                raise failure from error
        if failure:  # with no context, since an OSError there would pass for an outage and blame no trial
            raise failure
        if len(scores) != len(completions):
            raise self._error(f"gave {len(scores)} scores for {len(completions)} answers. Return one each")
        for example, completion, score in zip(examples, completions, scores, strict=True):
            if not _is_finite(score):
                row = _row_name(example, completion)
                raise self._error(f"gave {score!r:.60} for {row}. Return a finite number")
        return [float(score) for score in scores]

    def _failure(self, error: BaseException, examples: list[Example], lists: _MetricArguments) -> InputError:
        """Makes the error, naming the first row on which the function fails by itself."""
        for row, (example, completion) in enumerate(zip(examples, lists["completions"], strict=True)):
            try:
                list(self._call({name: values[row : row + 1] for name, values in lists.items()}))
            except (Exception, SystemExit) as again:
                if traceback.extract_tb(again.__traceback__)[-1].filename != __file__:
                    return self._error(
                        f"failed on {_row_name(example, completion)} ({_describe(again)}). "
                        f"Make it return a number for any answer, from the lists {', '.join(lists)}"
                    )
                break  # it could not be called at all
        return self._error(
            f"failed ({_describe(error)}) on the rows from {_row_name(examples[0])}. "
            f"It may take the lists {', '.join(lists)} by name, and must return a list of numbers"
        )

    def _call(self, lists: _MetricArguments) -> Any:
        """Passes lists by keyword, or prompts and completions first if it has other names for them."""
        parameters = inspect.signature(self.function).parameters
        if not self.metric.function:
            given = parameters.keys() & {"prompts", "completions", "references"}
            return self.function(**{name: lists[name] for name in given}, **self.metric.options)
        named = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        takes_all, first_two = len(named) < len(parameters), named[:2]
        wanted = {name: values for name, values in lists.items() if takes_all or name in parameters}
        if not named or "completions" in named or "references" in first_two or "prompts" in first_two[1:]:
            return self.function(**wanted)
        rest = {name: wanted[name] for name in wanted.keys() - {"prompts", "completions", *first_two}}
        return self.function(lists["prompts"], lists["completions"], **rest)

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.metric.key}: {self.metric.name} {problem}.")


def _is_outage(error: BaseException | None) -> bool:
    """Whether a service, such as a judge, could not be reached. HTTP clients wrap the system's error."""
    while error:
        is_connection = isinstance(error, ConnectionError) or type(error).__name__ == "ConnectionError"
        if is_connection and not isinstance(error, BrokenPipeError):  # which a program that ended gives
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_finite(score: Any) -> bool:
    try:
        return math.isfinite(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _row_name(example: Example, completion: str | None = None) -> str:
    name = example.origin or f"the prompt {example.prompt[:60]!r}"
    return name if completion is None else f"{name} and the answer {completion[:60]!r}"


def _load(metric: Metric) -> MetricFunction:
    """Finds a built-in function, or the user's, given as `file.py:name`, `module:name` or a pickle."""
    if metric.function is None:
        return METRICS["regex" if metric.pattern else metric.name]
    source, _, attribute = metric.function.rpartition(":")
    try:
        if source.endswith(PICKLE):
            return _unpickled(source)
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except StoreError:
        raise
    except Exception as error:
        raise InputError(f"{metric.key}: cannot load {source} ({_describe(error)}). Correct it.") from None
    functions: dict[str, MetricFunction] = {key: value for key, value in names.items() if callable(value)}
    if attribute not in functions:
        match = nearest(attribute, functions)
        fix = f"Did you mean {match}?" if match else "Define it there."
        raise InputError(f"{metric.key}: {source} has no function {attribute}. {fix}")
    return functions[attribute]


def _unpickled(path: str) -> MetricFunction:
    if not path.endswith(f".{sys.implementation.cache_tag}{PICKLE}"):  # its bytecode could crash this one
        raise ValueError("it is for the Python version in its name, so use that one")
    with opened(path) as file:
        function: MetricFunction = pickle.loads(file.read())
    return function


def _describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = next((f"{f.filename} line {f.lineno}: " for f in frames if "<frozen" not in f.filename), "")
    return f"{place}{type(error).__name__}: {' '.join(str(error).split())}"
