"""Reads another tool's config, and keeps an account of what became of each key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, TypeVar

from orchestrator.specs.errors import shown
from orchestrator.specs.peers import options_by_name, options_for
from orchestrator.specs.peers.option import Carried, NotNeeded, Unsupported
from workers.secrets import is_secret, redact
from workers.sections.base import as_list

T = TypeVar("T")
Status = Literal["carried over", "not needed", "unsupported"]  # the last stops an import
# These tools read YAML 1.1, which has more words for true and false.
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True)
class ImportedKey:
    """What became of one key of the other tool's config."""

    key: str
    status: Status
    ours: str = ""  # the spec's key, if it was carried over
    reason: str = ""  # if it was not


@dataclass
class Config:
    """A config, or a section of one. Reading a key marks it as carried over, unless its value is bad."""

    values: Mapping[str, Any]
    tool: str
    prefix: str = ""  # such as "datasets.0."
    scope: str = ""  # what the table has in front of its keys, such as "datasets."
    account: dict[str, ImportedKey] = field(default_factory=dict)  # shared with its sections
    sections: list["Config"] = field(default_factory=list)

    @property
    def is_refused(self) -> bool:
        return any(key.status == "unsupported" for key in self.account.values())

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, names: str, default: Any = None) -> Any:
        """The value of the first of these keys that has one."""
        given = [name for name in names.split() if self.has(name)]
        for name in given:
            rows = options_for(self.scope + name) or options_for(self.scope.rstrip("."))
            ours = next((row.ours for row in rows if isinstance(row, Carried)), "")
            self.account.setdefault(self.prefix + name, ImportedKey(self.prefix + name, "carried over", ours))
            if self.values[name] != self.values[given[0]]:
                self.refuse(name, f"contradicts {self.prefix}{given[0]}. Keep one")
        return self.values[given[0]] if given else default

    def number(self, names: str, default: T) -> float | T:
        if (value := self.get(names)) is None:
            return default
        if (number := as_number(value)) is None:
            self.refuse_value(names, "but must be a number")
        return default if number is None else number

    def count(self, names: str, default: int) -> int:
        if not (is_count := isinstance(number := self.number(names, default), int) and number > 0):
            self.refuse_value(names, "but must be a whole number above 0")
        return int(number) if is_count else default

    def flag(self, names: str, default: bool = False) -> bool:
        if (flag := as_flag(self.get(names, default))) is None:
            self.refuse_value(names, "but must be true or false")
        return default if flag is None else flag

    def text(self, names: str, default: str = "") -> str:
        if isinstance(value := self.get(names, default), dict | list):
            self.refuse_value(names, "but must be text")
            return default
        return str(value).lower() if isinstance(value, bool) else str(value)

    def texts(self, names: str, separator: str | None = None) -> list[str]:
        """A list, or one text with separators."""
        value = self.get(names, [])
        items = value.split(separator) if separator and isinstance(value, str) else as_list(value)
        if any(isinstance(item, dict | list) for item in items):
            self.refuse_value(names, "but must be a list of names")
            return []
        return [str(item).strip() if separator else str(item) for item in items if item not in ("", None)]

    def choice(self, names: str, choices: Mapping[str, T], default: str) -> T:
        """What a key's value stands for here."""
        if (value := self.text(names, default).lower()) not in choices:
            self.refuse_value(names, f"which is not supported. Use one of: {', '.join(choices)}")
        return choices.get(value, choices[default])

    def section(self, name: str, scope: str) -> "Config":
        if not isinstance(values := self.get(name, {}), dict):
            self.refuse_value(name, "but must be a section of keys")
        return self.child(values if isinstance(values, dict) else {}, f"{self.prefix}{name}.", scope)

    def entries(self, name: str) -> list["Config"]:
        """A list of data sets. One that is only a name has it as its path."""
        items = [item if isinstance(item, dict) else {"path": item} for item in as_list(self.get(name, []))]
        return [self.child(item, f"{name}.{at}.", "datasets.") for at, item in enumerate(items)]

    def child(self, values: Mapping[str, Any], prefix: str, scope: str) -> "Config":
        self.sections.append(Config(values, self.tool, prefix, scope, self.account))
        return self.sections[-1]

    def carry(self, names: str, ours: str) -> None:
        """Says that these keys went to another key than the table's."""
        self._mark(names, "carried over", ours=ours)

    def skip(self, names: str, reason: str) -> None:
        self._mark(names, "not needed", reason=reason)

    def skip_rest(self) -> None:
        """For a section that is refused as a whole, so that its other keys add no errors of their own."""
        self.skip(" ".join(self.values), "Its section is refused")

    def refuse(self, names: str, reason: str) -> None:
        """Refuses the first of these keys that is given. `reason` follows its name, and ends with the fix."""
        key = self.prefix + self._first(names)
        if not (key in self.account and self.account[key].status == "unsupported"):
            self.account[key] = ImportedKey(key, "unsupported", reason=reason)

    def refuse_value(self, names: str, reason: str) -> None:
        value = self.values.get(name := self._first(names))
        is_hidden = isinstance(value, dict) or is_secret(name, str(value)) or redact(str(value)) != str(value)
        self.refuse(name, f"is {'set' if is_hidden else shown(value)}, {reason}")

    def close(self) -> None:
        """Accounts for the keys that nothing has read."""
        for name, value in self.values.items():
            if self.prefix + name not in self.account:
                status, reason = self._judge(name, value)
                self.account[self.prefix + name] = ImportedKey(self.prefix + name, status, reason=reason)
        for section in self.sections:
            section.close()

    def _judge(self, name: str, value: Any) -> tuple[Status, str]:
        if value is None:
            return "not needed", "It has no value"
        rows = options_for(self.scope + name)
        for row in rows:
            if isinstance(row, NotNeeded) and row.only in ("", self.tool):
                return "not needed", row.note
        for row in rows:
            if isinstance(row, Unsupported):
                if _is_off(row, self.scope + name, value):
                    return "not needed", "It is off, or asks for what is done here anyway"
                return "unsupported", f"is not supported. {row.note}. Remove the key to train without it"
        if rows:
            return "unsupported", f"is not read by {self.tool} in such a job. Remove it"
        near = get_close_matches(self.scope + name, list(options_by_name()), n=1, cutoff=0.85)
        fix = f"Did you mean {near[0].removeprefix(self.scope)}? Correct it" if near else "Check what it does"
        return "unsupported", f"is unknown, so it may change what is learned. {fix}, or remove it"

    def _first(self, names: str) -> str:
        return next((name for name in names.split() if self.has(name)), names.split()[0])

    def _mark(self, names: str, status: Status, ours: str = "", reason: str = "") -> None:
        for key in (self.prefix + name for name in names.split() if self.has(name)):
            if key not in self.account or self.account[key].status == "carried over":
                self.account[key] = ImportedKey(key, status, ours, reason)


def as_flag(value: Any) -> bool | None:
    return bool(value) if value in (0, 1) else _FLAGS.get(str(value).lower())


def as_number(value: Any) -> float | None:
    """A finite number, as an int if it is whole. It may be written as text."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return (int(number) if number.is_integer() else number) if math.isfinite(number) else None


def _is_off(row: Unsupported, name: str, value: Any) -> bool:
    neutral = dict(written.partition("=")[::2] for written in row.names.split()).get(name)
    if not neutral:
        return not value or as_flag(value) is False
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return any(
        str(value).lower() == off.lower()
        or (as_number(off) is not None and as_number(off) == as_number(value))
        for off in neutral.split("|")
    )
