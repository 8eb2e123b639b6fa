"""The spec that an import builds, and the looks that it takes at the model and the data on the way."""

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from orchestrator.preflight.importing.config import Config
from workers.data.example import BadRow
from workers.data.sources import Source, list_sources
from workers.errors import InputError, OrchestratorError, first_line
from workers.sections import REPOSITORY, Data, Model
from workers.spec import assign

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
DataEntry = dict[str, Any]  # an item of data.train or data.eval
_FIRST_ROWS = 100


@dataclass(frozen=True)
class Batch:
    """What one GPU of the other tool takes in a step."""

    micro_batch: float = 1
    accumulation: float = 1
    packing_key: str = ""  # the key that turns packing on, if it is on
    rollouts: float = 1  # for GRPO, whose batches count completions there and prompts here


@dataclass
class Draft:
    config: Config
    path: Path  # of the other tool's file
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    comments: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what will differ, and what was assumed
    template: str = ""  # Jinja, which is written beside the spec
    batch: Batch = Batch()
    unreadable: str = ""  # why the last look at a file failed

    @property
    def task(self) -> str:
        return str(self.settings.get("task", "sft"))

    def set(self, key: str, value: Any, comment: str = "") -> None:
        """Sets a key of the spec, unless there is no value for it."""
        if value not in (None, "", [], {}):
            self.settings[key], self.comments[key] = value, comment

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, value in self.settings.items():
            assign(tree, key, value)
        return tree

    def find(self, path: str) -> str | None:
        """An existing path, made absolute. These tools start from the folder that they are run in, which may
        be the current one, the config's, or one above that."""
        expanded = os.path.expanduser(path)  # noqa: PTH111 (Path raises on an unknown ~name)
        for folder in (Path.cwd(), *self.path.absolute().parents):
            found = os.path.normpath(folder / expanded)
            if os.path.exists(found) or (glob.has_magic(path) and glob.glob(found)):  # noqa: PTH110, PTH207
                return found
        return None

    def local(self, path: str) -> str:
        """A path made absolute, with a note if nothing is there."""
        if found := self.find(path):
            return found
        self.note(f"{path} was not found, so it is taken to start from the current folder.")
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111

    def pretrained(self, name: str) -> str:
        """A model's folder made absolute, or else its id on the Hub."""
        if name and (found := self.find(name)) and Path(found).is_dir():
            return found
        return name if not name or REPOSITORY.fullmatch(name) or "/" not in name else self.local(name)

    def attempt(self, read: Callable[[], T]) -> T | None:
        """What `read` gives, or None if its files cannot be read. `unreadable` then says why."""
        try:
            return read()
        except (OrchestratorError, ValidationError) as error:
            self.unreadable = first_line(error).partition(". ")[0]  # without its fix, which is for a spec
            return None

    def refuse_unmeasured(self, config: Config, names: str, need: str, otherwise: str) -> None:
        fix = f"Import it where that can be read, or {otherwise}"
        config.refuse(names, f"needs {need}, which failed: {self.unreadable}. {fix}")

    def model(self) -> Model:
        """The model as it comes, without the spec's template and tokens."""
        keys = ("name", "revision", "tokenizer", "trust_remote_code")
        if "model.name" not in self.settings:
            raise InputError("no model is named")
        return Model(**{key: value for key, value in self.tree()["model"].items() if key in keys})

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        from workers.model.pretrained import load_tokenizer

        return self.attempt(lambda: load_tokenizer(self.model()))

    def count_rows(self, entry: DataEntry) -> int | None:
        return self.attempt(lambda: sum(source.count_rows() for source in _sources(entry)))

    def first_rows(self, entry: DataEntry) -> list[dict[str, Any]]:
        """An entry's first rows, or none if it cannot be read. One on the Hub is downloaded."""
        rows = []
        for record in self.attempt(lambda: list(islice(_sources(entry)[0].records(), _FIRST_ROWS))) or []:
            with suppress(BadRow):
                rows.append(record.parse())
        return rows


def _sources(entry: DataEntry) -> list[Source]:
    return list_sources(Data.model_validate({"train": entry}))
