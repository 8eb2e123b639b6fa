"""Writes rows as the bytes of each kind of data file, and reads them back."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from workers.data.sources import find_sources
from workers.sections import Data


def delimited(rows, separator=",", end="\r\n", above="", encoding="utf-8", quoting=csv.QUOTE_MINIMAL):
    lines = []
    for cells in [list(rows[0]), *(row.values() for row in rows)]:
        csv.writer(line := io.StringIO(), delimiter=separator, quoting=quoting).writerow(cells)
        lines.append(line.getvalue().removesuffix("\r\n") + end)
    return (above + "".join(lines)).encode(encoding)


def json_lines(rows, end="\n", encoding="utf-8"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode(encoding)


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def workbook(sheets, formats=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for cells in rows:
            sheet.append(list(cells))
        for cell in (cell for row in sheet for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"  # and not a formula
    for place, number_format in (formats or {}).items():
        sheet[place].number_format = number_format
    book.save(file := io.BytesIO())
    return file.getvalue()


def records_of(path, **data):
    return [record for source in find_sources(Data(train=str(path), **data)) for record in source.records()]


def rows_of(path, **data):
    return [record.parse() for record in records_of(path, **data)]
