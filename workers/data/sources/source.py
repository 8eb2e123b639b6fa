"""One data file, with how it is read and which of its columns are used."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from workers.data.formats.column_names import image_column
from workers.data.formats.columns import ColumnConfig, used_columns
from workers.data.formats.conversations import Formats, Row
from workers.data.readers import TABLES, ReaderOptions, Record, kind_of, read
from workers.data.sources.labels import Labels, with_label_names
from workers.sections import HUB, Columns, Entry
from workers.storage import info


@dataclass(frozen=True)
class Source:
    path: str
    columns: Columns
    unused: tuple[str, ...] = ()  # the other columns of its first rows
    held_out: bool = False  # named by data.eval
    formats: Formats = field(default_factory=dict)
    config: ColumnConfig = field(default_factory=ColumnConfig)
    entry: Entry | None = None  # that names it
    entry_number: int = 0
    notes: tuple[str, ...] = ()  # on choices made in reading it
    finds_images: bool = False  # in each row, under any usual name
    encoding: str | None = None  # data.encoding
    labels: Labels = field(default_factory=dict)  # from its data set's card
    commits: dict[str, str] = field(default_factory=dict)  # of its Hub data set, by the spec's name for it

    @property
    def size(self) -> int:
        return int(info(self.path).size)

    @property
    def folder(self) -> str | None:
        """The folder that its image paths start from. A Hub data set has none: it may name no local file."""
        is_foreign = self.entry and any(path.startswith(HUB) for path in self.entry.paths)
        return None if is_foreign else self.path.rpartition("/")[0]

    @property
    def is_plain_text(self) -> bool:
        return bool(self.columns.text or "text" in self.formats)

    @property
    def sheet(self) -> str | None:
        return self.entry.sheet if self.entry else None

    @property
    def share(self) -> float | None:
        return self.entry.share if self.entry else None

    @property
    def own_settings(self) -> dict[str, Any]:
        """The settings that decide its examples, beyond its contents and the `data` section."""
        keys = {"share", "columns", "format", "sheet"}
        settings = self.entry.model_dump(include=keys, exclude_none=True) if self.entry else {}
        settings |= {"entry": self.entry_number} if self.share else {}
        return settings | ({"prose": True} if kind_of(self.path) == ".txt" else {})

    def for_row(self, row: Row) -> "Source":
        """Finds this row's image column, since JSON rows may differ in having one and in its name."""
        if not self.finds_images:
            return self
        used = used_columns(self.columns, self.formats)
        name = image_column([name for name, cell in row.items() if cell and name not in used])
        return replace(self, columns=self.columns.model_copy(update={"image": name})) if name else self

    def records(self) -> Iterator[Record]:
        records = read(self.path, ReaderOptions(self.config.fits, self.sheet, self.encoding))
        if not self.labels:
            return records
        is_table = kind_of(self.path) in TABLES
        return (with_label_names(record, self.labels, is_table) for record in records)

    def count_rows(self) -> int:
        return sum(1 for _ in self.records())
