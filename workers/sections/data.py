"""The `data` section."""

from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from workers.sections.base import Count, Fraction, Positive, Section, Seed, Text, Texts, as_list
from workers.storage.encodings import codec_name

HUB = "hf://datasets/"
MAX_LENGTH = 2048
# Fewer held-out rows cannot rank trials, and more add little but time. The share comes before both.
_FEWEST_HELD_OUT, _MOST_HELD_OUT, MAX_HELD_OUT_SHARE = 128, 1000, 0.25


class _Roles(Section):
    @property
    def named(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class Columns(_Roles):
    prompt: Text | None = None
    completion: Text | None = None
    messages: Text | None = None
    text: Text | None = None
    system: Text | None = None
    tools: Text | None = None
    input: Text | None = None
    history: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    image: Text | None = None
    reasoning: Text | None = None
    label: Text | None = None


def _format_string(text: str) -> str:
    fix = 'Write {column} for a cell, and {{ or }} for a brace, as in {{"label": "{category}"}}'
    try:
        pieces = [piece for piece in Formatter().parse(text) if piece[1] is not None]
    except ValueError:
        raise ValueError(f"has a lone brace. {fix}") from None
    if not all(name and not (options or conversion) for _, name, options, conversion in pieces):
        raise ValueError(f"has braces around something that is not a column's name. {fix}")
    if not pieces:
        raise ValueError(f"names no column, so all rows would be alike. {fix}")
    return text


FormatString = Annotated[Text, AfterValidator(_format_string)]


class Format(_Roles):
    prompt: FormatString | None = None
    completion: FormatString | None = None
    text: FormatString | None = None
    system: FormatString | None = None


class DataFiles(Section):
    """Some files, and how to read them."""

    path: Text | Texts
    columns: Columns | None = None
    format: Format | None = None
    split: Text | None = None
    config: Text | None = None
    sheet: Text | None = None

    @property
    def paths(self) -> list[str]:
        return as_list(self.path)

    @model_validator(mode="after")
    def _keys_fit_the_path(self) -> Self:
        if (self.split or self.config) and not all(path.startswith(HUB) for path in self.paths):
            key = "split" if self.split else "config"
            raise ValueError(f"has {key}, which is for a path that starts with {HUB}. Remove it")
        return self


class Entry(DataFiles):
    """An item of data.train or data.eval."""

    share: Positive | None = None


_ENTRIES = TypeAdapter(dict[int, Entry])  # by their places, so that the faults of all are found at once


def _with_entries(value: Any) -> Any:
    """Checks each entry by itself, so that a fault in one is not reported as a list that should be text."""
    if not isinstance(value, dict | list):
        return value
    items = dict(enumerate(as_list(value)))
    entries = _ENTRIES.validate_python({at: item for at, item in items.items() if isinstance(item, dict)})
    return list((items | entries).values())


_Listed = Annotated[list[Text | Entry], Field(min_length=1)]
_Written = Text | Entry | _Listed
Encoding = Annotated[Text, AfterValidator(codec_name)]
ColumnNames = Annotated[list[Text], BeforeValidator(as_list, Text | list[Text])]


class Data(Section):
    train: Annotated[Text | _Listed, BeforeValidator(_with_entries, _Written)]
    eval: Annotated[Text | _Listed | None, BeforeValidator(_with_entries, _Written | None)] = None
    eval_fraction: Fraction | Literal["auto"] = "auto"
    encoding: Encoding | None = None
    columns: Columns | None = None
    format: Format | None = None
    ignore_columns: ColumnNames = Field(default=[])
    system: Text | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    max_length: Annotated[int, Field(ge=2)] = MAX_LENGTH
    overlong: Literal["auto", "drop", "truncate", "error"] = "auto"
    bad_rows: Literal["error", "skip"] = "error"
    special_tokens: Literal["bad_row", "allow"] = "bad_row"
    max_rows: Count | None = None
    max_eval_rows: Count | None = None
    shuffle: bool = True
    seed: Seed = 0

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, tree: Any) -> Any:
        """A limit that the user chose may drop any share of the rows. A resolved spec has that as `drop`."""
        return {"overlong": "drop"} | tree if isinstance(tree, dict) and "max_length" in tree else tree

    @property
    def refuses_many_overlong(self) -> bool:
        """Whether nothing in the spec says that rows over the limit may be lost."""
        return self.overlong == "auto" and self.max_length == MAX_LENGTH

    @property
    def evaluated(self) -> bool:
        return self.eval is not None or self.eval_fraction != 0

    def held_out_fraction(self, rows: int) -> float:
        """The fraction to hold out of this many rows. `auto` is 5%, within the limits above."""
        if self.eval_fraction != "auto":
            return self.eval_fraction
        return min(MAX_HELD_OUT_SHARE, min(max(0.05 * rows, _FEWEST_HELD_OUT), _MOST_HELD_OUT) / rows)

    def entries(self, split: str) -> list[Entry]:
        """The entries of `train` or of `eval`, however they were written."""
        items = as_list(getattr(self, split) or [])
        return [Entry(path=item) if isinstance(item, str) else item for item in items]

    @property
    def paths(self) -> list[str]:
        return [path for split in ("train", "eval") for entry in self.entries(split) for path in entry.paths]
