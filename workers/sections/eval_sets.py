"""`eval.sets`: further named rows, whose loss is measured beside the held-out score."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from workers.sections.base import Count, Text
from workers.sections.data import MAX_LENGTH, ColumnNames, Data, DataFiles, Encoding, Entry

SETS = "eval.sets"
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,39}", re.ASCII)  # part of a score's name, and of a file's


class EvalSet(DataFiles):
    """Supervised rows or plain text, whatever the task. It inherits nothing from the `data` section."""

    encoding: Encoding | None = None
    ignore_columns: ColumnNames = Field(default=[])
    system: Text | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    max_length: Annotated[int, Field(ge=2)] = MAX_LENGTH
    overlong: Literal["drop", "truncate", "error"] = "truncate"
    bad_rows: Literal["error", "skip"] = "error"
    special_tokens: Literal["bad_row", "allow"] = "bad_row"
    max_rows: Count | None = 128

    @property
    def data(self) -> Data:
        """A `data` section that has these files as `data.eval`, and none to train on."""
        entry = Entry(path=self.path, split=self.split, config=self.config, sheet=self.sheet)
        settings = {key: value for key, value in self if key in Data.model_fields}
        return Data.model_construct(train=[], eval=[entry], **settings)


def loss_name(name: str) -> str:
    """As transformers' `Trainer` names the loss on one of several evaluation sets."""
    return f"eval_{name}_loss"


def with_path(written: Any) -> Any:
    """Spells out a set that is written as only its path or paths."""
    return {"path": written} if isinstance(written, str | list) else written


def _named(sets: Any) -> Any:
    """Checks the names, and leaves out a set that is null, as one that a base spec had may be."""
    if not isinstance(sets, dict):
        raise ValueError("must give each set a name, as in sets: {chat: general.jsonl}")
    for name in sets:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f'has the name "{name}". Use a word of up to 40 letters, digits, _ and -')
    return {name: written for name, written in sets.items() if written is not None}


_WrittenSet = Annotated[EvalSet, BeforeValidator(with_path, Text | list[Text] | EvalSet | None)]
EvalSets = Annotated[dict[str, _WrittenSet], BeforeValidator(_named)]
