import csv
import datetime
import json
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.inference.table_files import SUFFIXES, check_output, parquet, workbook, write_rows
from workers.data.readers import read
from workers.data.readers.record import parse_json
from workers.errors import InputError

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@SUM(1)", "\t=1", " =1", "- item", "-1e5+A1", "\uff1d1+1"]
HARMLESS = ["-5", "+3.2", "-1e5", "-1,234.50", "-3,5", "-.5", "-5%", "-$5", "-", "a=b", "'quoted", "#N/A"]


def cells_of(path):
    return [cell for (cell,) in openpyxl.load_workbook(path).active.iter_rows(min_row=2)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_texts_are_read_back_as_they_were_written(tmp_path, suffix):
    texts = ["007", "1.50", " žluť 😀 ", 'a,"b";\tc', "two\r\nlines\n", "bell\x07", "a\u2028b", "#N/A"]
    rows = [{"text": text, "name": "x"} for text in texts]
    path = tmp_path / "new" / f"rows{suffix.upper()}"
    assert write_rows(path, ["text", "name"], iter(rows)) == []
    assert [record.parse() for record in read(str(path))] == rows
    assert list(path.parent.iterdir()) == [path]


def test_no_text_becomes_a_formula_in_csv_and_numbers_are_unchanged(tmp_path):
    (note,) = write_rows(tmp_path / "a.csv", ["=name"], [[text] for text in [*FORMULAS, *HARMLESS, -np.inf]])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        written = [cell for (cell,) in csv.reader(file)]
    assert written == ["'=name", *(f"'{text}" for text in FORMULAS), *HARMLESS, "-inf"]
    assert f"{len(FORMULAS) + 1} texts" in note


def test_a_workbook_has_every_text_as_a_text(tmp_path):
    write_rows(tmp_path / "a.xlsx", ["text"], [[text] for text in FORMULAS + HARMLESS])
    cells = cells_of(tmp_path / "a.xlsx")
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in FORMULAS + HARMLESS]


def test_only_a_csv_beyond_ascii_gets_the_mark_that_excel_needs(tmp_path):
    write_rows(tmp_path / "a.csv", ["text"], [["a"], ["é"]])
    write_rows(tmp_path / "b.csv", ["text"], [["a"], ["e"]])
    assert (tmp_path / "a.csv").read_bytes() == "text\r\na\r\né\r\n".encode("utf-8-sig")
    assert (tmp_path / "b.csv").read_bytes() == b"text\r\na\r\ne\r\n"


def test_a_value_that_excel_would_change_is_a_text(tmp_path):
    noon = datetime.datetime(2024, 5, 3, 12)
    kept = [-5, 0.1 + 0.2, True, noon, np.float64(0.25), Decimal("1.50")]
    changed = [2**60 + 1, Decimal("0.12345678901234567891"), noon.replace(tzinfo=datetime.UTC), [1, "a"]]
    write_rows(tmp_path / "a.xlsx", ["value"], [[value] for value in kept + changed])
    cells = cells_of(tmp_path / "a.xlsx")
    texts = [str(2**60 + 1), "0.12345678901234567891", "2024-05-03 12:00:00+00:00", '[1, "a"]']
    assert [cell.value for cell in cells] == kept + texts
    assert cells[len(kept) - 1].number_format == "0.00"


def test_what_a_workbook_cannot_hold_is_told(tmp_path, monkeypatch):
    full = "a" * workbook.MAX_CHARACTERS
    (note,) = write_rows(tmp_path / "a.xlsx", ["text"], [[full], [full + "a"], ["😀" * 20_000]])
    whole, *cut = [cell.value for cell in cells_of(tmp_path / "a.xlsx")]
    assert whole == full and "Cut 2 texts" in note
    assert all(text.endswith("[cut]") and len(text.encode("utf-16-le")) <= 2 * len(full) for text in cut)
    monkeypatch.setattr(workbook, "MAX_ROWS", 3)
    write_rows(tmp_path / "b.xlsx", ["n"], [[1], [2]])
    with pytest.raises(InputError, match="larger than the 2 rows"):
        write_rows(tmp_path / "c.xlsx", ["n"], [[1], [2], [3]])


def test_a_parquet_column_has_the_type_that_holds_all_of_its_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_ROWS", 1)
    lines = [
        '{"late": null, "real": 1, "list": [], "mixed": 1, "keys": {"a": 1}, "big": 1, "long": 0.5}',
        '{"late": 2, "real": 1.50, "list": ["a"], "mixed": true, "keys": {"b": 1.10}, '
        '"big": 123456789012345678901234, "long": 0.12345678901234567891}',
    ]
    rows = list(map(parse_json, lines))
    (note,) = write_rows(tmp_path / "a.parquet", list(rows[0]), rows)
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.schema.types[:2] == [pa.int64(), pa.float64()]
    assert table.to_pydict() == {
        "late": [None, 2],
        "real": [1, 1.5],
        "list": [[], ["a"]],
        "mixed": ["1", "true"],
        "keys": ['{"a": 1}', '{"b": 1.10}'],
        "big": ["1", "123456789012345678901234"],
        "long": ["0.5", "0.12345678901234567891"],
    }
    assert '"mixed", "keys", "big", "long" as text' in note


def test_json_has_no_nan_and_no_key_that_a_row_lacks(tmp_path):
    write_rows(tmp_path / "a.json", ["a", "b"], [{"a": np.float32("nan"), "b": np.int64(2)}, {"b": None}])
    assert json.loads((tmp_path / "a.json").read_text()) == [{"a": None, "b": 2}, {"b": None}]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_a_failed_write_leaves_nothing_and_no_file_is_replaced(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"

    def rows(event):
        yield {"a": 1}
        event()

    with pytest.raises(ZeroDivisionError):
        write_rows(path, ["a"], rows(lambda: 1 / 0))
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="exists already"):
        write_rows(path, ["a"], rows(lambda: path.write_text("mine")))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


def test_an_output_is_checked_without_making_anything(tmp_path):
    (tmp_path / "link.csv").symlink_to("nowhere")
    (tmp_path / "file").touch()
    refused = {"link.csv": "exists", "a.xls": "no format", "a.csv.gz": "no format", "file/a.csv": "cannot be"}
    for name, cause in refused.items():
        with pytest.raises(InputError, match=cause):
            check_output(tmp_path / name)
    assert check_output(tmp_path / "new" / "a.CSV") == tmp_path / "new" / "a.CSV"
    assert not (tmp_path / "new").exists()
