"""A spec's keys before validation, with where each was written. Jobs and tokenizers share this."""

import copy
import datetime
import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.specs.search_space import from_tune
from workers.errors import InputError
from workers.spec import assign
from workers.tasks.base import Faults


@dataclass
class Document:
    tree: dict[str, Any]
    origin: str = ""
    places: dict[str, str] = field(default_factory=dict)  # dotted key → "job.yaml line 3"

    def override(self, overrides: Mapping[str, Any], place: str = "override") -> None:
        """Sets dotted keys. Errors in them name `place`, and no longer a line of the file."""
        for key, value in overrides.items():
            assign(self.tree, key, plain(value))
            self.places = {k: p for k, p in self.places.items() if not k.startswith(f"{key}.")} | {key: place}
            self.places.setdefault(key.partition(".")[0], place)

    def error(self, key: str, message: str) -> InputError:
        """An error placed at the key, or else at the nearest section that was written."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        place = self.places.get(key, self.origin)
        return InputError(f"{place}: {message}" if place else message)

    def raise_first(self, faults: Faults) -> None:
        for key, fault in faults:
            raise self.error(key, f"{key} {fault}.")


def plain(value: Any) -> Any:
    """Copies a value, with Python's paths, dates, tuples and Tune's domains as a file would have them."""
    value = from_tune(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if callable(value):
        return value
    if isinstance(value, datetime.date):
        return value.isoformat()
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def anchored(value: Any, base: Path, may_be_glob: bool = False) -> Any:
    """Resolves a path, a data entry or a list of them from `base`. Wrong types are left to validation."""
    if isinstance(value, list):
        return [anchored(item, base, may_be_glob) for item in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": anchored(value["path"], base, may_be_glob)}
    if not (value and isinstance(value, str)):
        return value
    if "://" in value:
        return value.rstrip("/")
    if may_be_glob and glob.has_magic(value) and not (base / value).exists():
        base = Path(glob.escape(str(base)))  # brackets in the folder's name are not part of the pattern
    return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (Path raises on an unknown ~name)
