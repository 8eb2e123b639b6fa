"""The rows of `--file` as one table, which is read several times and never held."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.inference.prompts import FileRow, Note, PromptFiles, find_column
from orchestrator.inference.table_files import new_file, workbook, write_rows
from orchestrator.inference.table_files.cells import ABSENT, Verbatim
from orchestrator.inference.table_files.parquet import write_batches
from orchestrator.reporting.progress import counter
from workers.data.formats.column_names import matching_names, plain_name
from workers.data.formats.columns import quoted
from workers.data.readers import TABLES, kind_of
from workers.data.readers.parquet import read_batches
from workers.errors import InputError
from workers.storage import info

_ADDED_TYPES = {"answer": pa.string(), "confidence": pa.float64()}

Answers = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Table:
    files: PromptFiles
    headings: dict[str, str]  # as written, by each column's name, which is never blank or a duplicate
    separator: str
    count: int
    stamps: list[object]

    def check_unchanged(self) -> None:
        if _stamps(self.files) != self.stamps:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(
            f"{self.files.path} was changed while it was being read. Run the same command again."
        )

    def free_names(self, wanted: list[str], note: Note) -> dict[str, str]:
        """Names each added column, so that it differs from the others in more than letter case."""
        taken, names = set(map(plain_name, self.headings)), {}
        for name in wanted:
            numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
            names[name] = next(free for free in numbered if plain_name(free) not in taken)
            if names[name] != name:
                (own, *_) = matching_names(list(self.headings), name)
                note(f'{self.files.path} has a column "{own}" already, so the new one is "{names[name]}".')
        return names

    def write(self, target: Path, added: dict[str, str], answers: Answers, scratch: Path) -> list[str]:
        """Writes each row with its answer. Returns notes of what the format could not keep as it was."""
        suffix = target.suffix.lower()
        if suffix == ".parquet" and self._has_one_schema():
            with new_file(target, scratch) as partial:
                write_batches(partial, self._batches(added, answers))
            return []
        names, notes = list(self.headings), []
        if suffix in TABLES:
            names = list(self.headings.values())
        elif renamed := [name for name, heading in self.headings.items() if name != heading]:
            notes.append(
                f"This format needs a name for each column, and none twice, so it has {quoted(renamed)}."
            )
        names += added.values()
        rows = self._rows(list(added), answers)
        return notes + write_rows(target, names, rows, separator=self.separator, scratch=scratch)

    def _rows(self, added: list[str], answers: Answers) -> Iterator[list[Any]]:
        with counter("Writing", self.count) as advance:
            for row, answer in zip(self.files.rows(), answers, strict=False):
                cells = _cells(row)
                yield [*(cells.get(name, ABSENT) for name in self.headings), *map(answer.get, added)]
                advance(1)
        self.check_unchanged()

    def _has_one_schema(self) -> bool:
        if any(kind_of(file) != ".parquet" for file in self.files.files):
            return False
        schemas = [batch.schema for file in self.files.files for batch in islice(read_batches(file), 1)]
        return all(schema.equals(schemas[0]) for schema in schemas)

    def _batches(self, added: dict[str, str], answers: Answers) -> Iterator[pa.RecordBatch]:
        """Copies Parquet's columns without reading their values, so that every type stays as it is."""
        with counter("Writing", self.count) as advance:
            for batch in (batch for file in self.files.files for batch in read_batches(file)):
                if len(own := list(islice(answers, len(batch)))) < len(batch):
                    raise self._changed()
                for key, name in added.items():
                    batch = batch.append_column(
                        name, pa.array([row.get(key) for row in own], _ADDED_TYPES[key])
                    )
                yield batch
                advance(len(batch))
        self.check_unchanged()


def read_table(files: PromptFiles, column: str | None, target: Path, note: Note) -> Table:
    """Finds the columns, and every fault that shows without a model."""
    files, stamps = replace(files, options=replace(files.options, keeps_cells=True)), _stamps(files)
    headings: dict[str, str] = {}
    separator, rows, is_workbook = ",", 0, target.suffix.lower() == ".xlsx"
    with counter("Reading", None) as advance:
        for rows, row in enumerate(files.rows(note), 1):  # noqa: B007
            cells, written = _cells(row), row.record.cells
            for name in (name for name in cells if name not in headings):
                heading = written.headings.get(name, name) if written else name
                headings[name] = Verbatim(heading) if written and written.separator else heading
            if written and written.separator and len(cells) > 1 and kind_of(row.file) == ".csv":
                separator = written.separator
            if is_workbook and (long := [name for name in cells if workbook.is_too_long(cells[name])]):
                limit = f"the {workbook.MAX_CHARACTERS:,} characters that a workbook's cell holds"
                raise InputError(
                    f'{row.place}: column "{long[0]}" has more than {limit}. {workbook.OTHER_FORMATS}.'
                )
            advance(1)
    if not headings:
        raise InputError(f"{files.path} has no prompts. Add some, below a header if it is a table.")
    if column:
        find_column(files.path, column, list(headings))
    if is_workbook:
        workbook.check_size(rows, len(headings) + len(_ADDED_TYPES))
    return Table(files, headings, separator, rows, stamps)


def _cells(row: FileRow) -> dict[str, Any]:
    if not (cells := row.record.cells):
        return row.parse()
    return {name: Verbatim(text) for name, text in cells.values.items()} if cells.separator else cells.values


def _stamps(files: PromptFiles) -> list[object]:
    return [(found.size, found.mtime_ns) for found in map(info, files.files)]
