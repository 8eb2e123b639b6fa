"""The `sweep` section: a search space and how to search it."""

import math
import re
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    WrapValidator,
    model_serializer,
    model_validator,
)

from workers.sections.base import Count, Section, Text
from workers.sections.evaluation import LOSS

Params = dict[str, Any]  # dotted key → value

DEFAULT_TRIALS, AUTO_TRIALS = 16, 8
RANK, LR = "lora.r", "train.lr"
TUNE = "tune:"  # before the class name of a searcher or a scheduler that was passed to `run`
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?) ?([smhd]) ?"


class Range(Section):
    """Written as `{log: [low, high]}`, `{uniform: …}` or `{int: …}`. Both ends are included."""

    scale: Literal["log", "uniform", "int"]
    low: int | float
    high: int | float

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        match list(value.items()) if isinstance(value, dict) else None:
            case [("log" | "uniform" | "int" as scale, [int() | float() as low, int() | float() as high])]:
                if low >= high:
                    raise ValueError(f"runs from {low} to {high}. Put the smaller end first")
                if scale == "log" and low <= 0:
                    raise ValueError("is a log range, so both ends must be above 0")
                if scale == "int" and not (isinstance(low, int) and isinstance(high, int)):
                    raise ValueError("is an int range, so both ends must be whole numbers")
                if scale == "int" and high - low >= sys.maxsize:
                    raise ValueError("is an int range of 2^63 values or more. Narrow it")
                number = int if scale == "int" else float
                return {"scale": scale, "low": number(low), "high": number(high)}
        raise ValueError("must be a list of values, {log: [low, high]}, {uniform: […]} or {int: […]}")

    @model_serializer
    def _to_written(self) -> dict[str, list[int | float]]:
        return {self.scale: [self.low, self.high]}


Domain = Annotated[
    Annotated[list[Any], Field(min_length=1), Tag("list")] | Annotated[Range, Tag("range")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "range"),
]


def _duration(text: Any) -> Any:
    if not (isinstance(text, str) and re.fullmatch(f"({_SPAN})+", text) and _seconds(text)):
        raise ValueError(f'is "{text}", which is no length of time. Write one such as 90s, 45m or 1h30m')
    return text


def _seconds(duration: str) -> float:
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, duration))


def is_tune_object(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(TUNE)


_OR_TUNE_OBJECT = WrapValidator(lambda value, handler: value if is_tune_object(value) else handler(value))


def default_search(written: dict[str, Any]) -> str:
    """A space or a scheduler that the user gives is searched with TPE."""
    return "auto" if written.get("space") is None and written.get("scheduler") is None else "tpe"


class Sweep(Section):
    space: dict[str, Domain] = {}
    trials: Count | None = None
    search: Annotated[Literal["auto", "tpe", "random", "grid"], _OR_TUNE_OBJECT] = "auto"
    scheduler: Annotated[Literal["asha", "none"] | None, _OR_TUNE_OBJECT] = None
    metric: Text = LOSS
    mode: Literal["min", "max"] | None = None
    max_time: Annotated[str, BeforeValidator(_duration)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        written = {"search": default_search(written)} | written
        if written["search"] != "auto" and written.get("scheduler") is None:
            written["scheduler"] = "none" if is_tune_object(written["search"]) else "asha"
        return written

    @model_validator(mode="after")
    def _keys_fit_the_search(self) -> Self:
        if self.search == "auto" and self.scheduler:
            raise ValueError(
                "has search: auto, which pauses trials itself. Remove scheduler, or set search: tpe"
            )
        if self.search != "auto" and not (self.space or is_tune_object(self.search)):
            raise ValueError("has an empty space. Name a key in it, such as {train.lr: [1e-4, 1e-3]}")
        for key, domain in self.space.items():
            if self.search == "grid" and self.choices(key) is None:
                raise ValueError(f"is a grid, but {key} is a range. List its values, or set search: tpe")
            if self.search == "auto" and not (key == RANK and isinstance(domain, list)):
                fix = f"To search {key} as written, set search: tpe"
                raise ValueError(f"has search: auto, whose space is only a list for {RANK}. {fix}")
        return self

    def choices(self, key: str) -> list[Any] | range | None:
        """The distinct values that a key can take, or None if they are continuous."""
        domain = self.space[key]
        if isinstance(domain, list):
            return [value for index, value in enumerate(domain) if value not in domain[:index]]
        return range(int(domain.low), int(domain.high) + 1) if domain.scale == "int" else None

    @property
    def max_seconds(self) -> float:
        return _seconds(self.max_time) if self.max_time else math.inf


def trial_limit(sweep: Sweep) -> float:
    return sweep.trials or {"auto": AUTO_TRIALS, "grid": math.inf}.get(sweep.search, DEFAULT_TRIALS)


def trial_count(sweep: Sweep | None) -> int:
    """The most trials to run: 1 without a sweep, and no more than a finite space has."""
    if not sweep:
        return 1
    if sweep.search == "auto" or is_tune_object(sweep.search):
        return int(trial_limit(sweep))
    sizes = [math.inf if values is None else len(values) for values in map(sweep.choices, sweep.space)]
    return int(min(trial_limit(sweep), math.prod(sizes)))
