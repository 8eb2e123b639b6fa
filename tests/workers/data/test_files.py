"""Files as people save them give the rows of a clean one."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import random
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.previews import answers, refusal, texts
from tests.support.saving import delimited, json_lines, parquet, records_of, rows_of, workbook
from workers.data.readers import read
from workers.data.readers.record import REPEATED_HEADER
from workers.errors import InputError

PIECES = ["cat", "007", "1.10", "NA", "null", "TRUE", "1e3", "=1+1", "2024-01-02", "sep=;", "#", "-"]
PIECES += [" ", "  ", ",", ";", "\t", "|", '"', '""', "'", "\\", "\\n", "{", "}", "[", "]", "\n", "\n\n"]
WESTERN = [*PIECES, "é", "ß", "€", "“so”", "\r\n", "\r"]
ANY = [*WESTERN, "猫", "🙂", "я", "\u2028", "\x85", "\x0c", "\ufeff", "\x00"]
IN_XML = [*PIECES, "é", "猫", "🙂"]


FORMS = {
    "commas.csv": (delimited, ANY),
    "quoted.csv": (partial(delimited, quoting=csv.QUOTE_ALL, end="\n"), ANY),
    "semicolons.csv": (partial(delimited, separator=";", encoding="utf-8-sig"), ANY),
    "bars.csv": (partial(delimited, separator="|", end="\r"), ANY),
    "western.csv": (partial(delimited, separator=";", encoding="cp1252"), WESTERN),
    "excel.csv": (partial(delimited, separator=";", above="sep=;\r\n"), ANY),
    "titled.csv": (partial(delimited, above="Tickets, by day\r\n\r\nMay,,\r\n,,\r\n", end="\n,,\n\n"), ANY),
    "tabs.tsv": (partial(delimited, separator="\t"), ANY),
    "unicode text.csv": (partial(delimited, separator="\t", encoding="utf-16"), ANY),
    "unmarked.CSV": (partial(delimited, encoding="utf-16-be"), ANY),
    "packed.tsv.bz2": (lambda rows: bz2.compress(delimited(rows, "\t")), ANY),
    "packed.jsonl.xz": (lambda rows: lzma.compress(json_lines(rows), preset=0), ANY),
    "packed.jsonl.zst": (lambda rows: pa.compress(json_lines(rows), "zstd", asbytes=True), ANY),
    "unpacked.csv.gz": (delimited, ANY),
    "packed.csv.gz": (lambda rows: gzip.compress(delimited(rows)), ANY),
    "lines.jsonl": (json_lines, ANY),
    "wide.ndjson": (partial(json_lines, end="\r\n\r\n", encoding="utf-16"), ANY),
    "lines.json": (json_lines, ANY),
    "array.json": (lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-8-sig"), ANY),
    "array.jsonl": (lambda rows: json.dumps(rows).encode(), ANY),
    "objects.jsonl": (lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(), ANY),
    "packed.json.gz": (lambda rows: gzip.compress(json.dumps(rows).encode()), ANY),
    "columns.parquet": (parquet, ANY),
    "sheet.xlsx": (lambda rows: workbook({"A": [["Title"], [], rows[0], *map(dict.values, rows)]}), IN_XML),
}


ENCODINGS = {"western.csv": "cp1252", "unmarked.CSV": "utf-16-be"}


def random_table(draw, pieces):
    names = ["prompt", "completion", *["note"] * draw.randint(0, 1)]
    draw.shuffle(names)
    rows = [
        {name: "".join(draw.choices(pieces, k=draw.randint(0, 6))) for name in names}
        for _ in range(draw.randint(1, 30))
    ]
    return [row for row in rows if "".join(row.values()).strip()] or random_table(draw, pieces)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_any_table_of_text_reads_back_the_same(tmp_path, name):
    save, pieces = FORMS[name]
    for seed in range(40):
        rows = random_table(random.Random(f"{name} {seed}"), pieces)
        (tmp_path / name).write_bytes(save(rows))
        assert rows_of(tmp_path / name, encoding=ENCODINGS.get(name)) == rows, seed


def saved_somehow(draw, rows):
    """Returns a file's name, its bytes and its encoding, for a random mix of the ways to save a table."""
    encoding = draw.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
    end, title = (
        draw.choice(["\n", "\r\n", "\r"]),
        draw.choice([[], [], ["Words"], ["Export", "# of May", ""]]),
    )
    match kind := draw.choice(["csv", "csv", "csv", "tsv", "tsv", "jsonl", "json", "parquet", "xlsx"]):
        case "parquet":
            return "a.parquet", parquet(rows), None
        case "xlsx":
            lines = [*([line] for line in title), rows[0], *map(dict.values, rows)]
            return "a.xlsx", workbook({"A": lines}), None
        case "json":
            content = json.dumps(rows, indent=draw.choice([None, 1]), ensure_ascii=False).encode(encoding)
        case "jsonl":
            content = json_lines(rows, end, encoding)
        case _:
            separator = "\t" if kind == "tsv" else draw.choice(",;\t|")
            padding = separator * (len(rows[0]) - 1) * draw.randint(0, 1)
            above = "".join(line + padding + end for line in title)
            quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            content = delimited(rows, separator, end * draw.randint(1, 2), above, encoding, quoting)
    return f"a.{kind}", content, encoding if encoding in ("utf-16-le", "cp1252") else None


@pytest.mark.slow
def test_a_table_with_any_names_saved_in_any_way_is_read_whole_or_refused(tmp_path):
    """Cells are often usual column names, so a row of data may look more like a header than the header."""
    names = ["question", "Answer", "word", "opposite", "text", "größe", "a b"]
    outcomes = []
    for seed in range(400):
        draw = random.Random(seed)
        header = draw.sample(names, draw.randint(2, 3))
        pieces = ["question", "answer", "text", "é", *draw.sample(PIECES, draw.randint(0, 5))]
        rows = [
            {name: "".join(draw.choices(pieces, k=draw.choice([1, 1, 1, 0, 3]))) for name in header}
            for _ in range(draw.randint(1, 8))
        ]
        rows = [row for row in rows if "".join(row.values()).strip() and list(row.values()) != header]
        if not rows:
            continue
        name, content, encoding = saved_somehow(draw, rows)
        (tmp_path / name).write_bytes(content)
        columns = {"prompt": header[0], "completion": header[1]}
        assert rows_of(tmp_path / name, columns=columns, encoding=encoding) == rows, seed
        try:
            outcomes.append(rows_of(tmp_path / name) == rows)
        except InputError:
            outcomes.append(None)
        assert outcomes[-1] is not False, seed
    assert True in outcomes and None in outcomes


@pytest.mark.parametrize("name", ["commas.csv", "unicode text.csv", "lines.jsonl", "array.json"])
def test_rows_and_their_lines_do_not_depend_on_where_a_read_ends(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(FORMS[name][0](random_table(random.Random(1), ANY) * 3))
    whole = list(read(str(tmp_path / name)))
    monkeypatch.setattr("workers.data.readers.text._START_CHARACTERS", 100)
    for size in range(400, 420):
        monkeypatch.setattr("workers.data.readers.text._READ_BYTES", size)
        assert list(read(str(tmp_path / name))) == whole, size


@pytest.mark.slow
def test_30000_rows_of_three_line_answers_stay_whole(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": f'one, {n}\n"two"\nthree {"." * 40}'} for n in range(30_000)]
    (tmp_path / "rows.csv").write_bytes(delimited(rows))
    assert rows_of(tmp_path / "rows.csv") == rows
    assert list(read(str(tmp_path / "rows.csv")))[-1].place == f"line {2 + 3 * 29_999}"


@pytest.mark.parametrize("name", ["commas.csv", "lines.jsonl", "array.json"])
def test_a_very_long_cell_is_whole(tmp_path, name):
    rows = [{"prompt": "a", "completion": "long,\n" * 500_000}, {"prompt": "b", "completion": "c"}]
    (tmp_path / name).write_bytes(FORMS[name][0](rows))
    assert rows_of(tmp_path / name) == rows


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        (" Prompt ,COMPLETION\nq,a\n", []),
        ("prompt, completion\nq, a\n", []),
        ('id, prompt, completion\n1,"q", a\n', []),
        ("Conversations\nprompt,completion\nq,a\n", []),
        ("prompt,completion\nq,a,\n", []),
        (",prompt,completion\n0,q,a\n", []),
        ("My Text;The_Label\nq;a\n", ["data.columns={prompt: my text, completion: the label}"]),
    ],
    ids=[
        "case",
        "typed spaces",
        "spaces and quotes",
        "a title like a column",
        "a last separator",
        "pandas' index",
        "named",
    ],
)
def test_an_untidy_header_gives_the_clean_files_example(show, content, arguments):
    assert show(content, *arguments, name="rows.csv") == show([{"prompt": "q", "completion": "a"}])


def test_choices_that_could_surprise_are_printed(invoke):
    done = invoke("Export\nprompt;completion\ncafé;thé\n", name="rows.csv")
    assert "⟦thé<|end|>⟧" in done.stdout
    assert "has its header at line 2" in done.stderr


def test_a_workbook_is_read_as_it_is_shown(show):
    values = [7, 1.1, 0.1 + 0.2, 0.25, True, datetime.date(2024, 1, 2), "007"]
    book = workbook(
        {"A": [["prompt", "completion"], *(["q", value] for value in values)]},
        {"B2": "000", "B3": "0.00", "B5": "0%"},
    )
    assert answers(show(book, name="a.xlsx")) == ["007", "1.10", "0.3", "25%", "TRUE", "2024-01-02", "007"]


def test_a_sheet_is_chosen_by_its_columns_or_its_name_and_never_by_luck(show, invoke):
    header = ["prompt", "completion"]
    assert answers(show(workbook({"Notes": [["hi"]], "B": [header, "qb"]}), name="a.xlsx")) == ["b"]
    both = workbook({"A": [header, "qa"], "B": [header, "qb"]})
    assert 'has the sheets "A", "B". Choose one' in refusal(invoke(both, name="a.xlsx"))


def test_the_named_sheet_is_read(show, invoke, tmp_path):
    both = workbook({name: [["prompt", "completion"], ["q", name]] for name in "AB"})
    entry = f"data.train={{path: {tmp_path}/a.xlsx, sheet: %s}}"
    assert answers(show(both, entry % "B", name="a.xlsx")) == ["B"]
    assert 'no sheet "C"' in refusal(invoke(both, entry % "C", name="a.xlsx"))


@pytest.mark.parametrize(
    ("content", "rows"), [("a\r\nb\r\n\r\n\r\n c\r\n", ["a\nb", " c"]), ("a\nb\n\n", ["a", "b"])]
)
def test_plain_text_has_a_row_for_each_paragraph_or_else_each_line(show, content, rows):
    assert texts(show(content, name="a.txt")) == [f"<s>{row}</s>" for row in rows]


def test_a_folder_leaves_out_what_is_not_its_data_and_says_so(invoke, tmp_path):
    (folder := tmp_path / "données").mkdir()
    for name in ("a.csv", ".b.csv", "LICENSE.txt", "notes.txt", "README.md"):
        (folder / name).write_text(f"prompt,completion\nq,{name}\n")
    done = invoke(None, name="données")
    assert done.stdout.count("Row ") == 1 and "⟦a.csv" in done.stdout
    assert "is read without notes.txt. List a file" in done.stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", workbook({"A": [["a"]]}), "is a workbook or a zip archive. Give it its own ending"),
        ("rows.csv", parquet([{"a": "b"}]), "is Parquet. Give it its own ending"),
        ("rows.csv", "prompt,completion\nq,a\n".encode("utf-16")[:-1], "line 2 is not valid UTF-16"),
        ("rows.csv", "prompt,completion\nq,こんにちは\n".encode("shift-jis"), "Save it as UTF-8"),
        ("rows.csv", "what is it,a cat\nand this,a dog\n", "cannot tell which of the columns"),
        ("rows.csv", "Answer,answer ,prompt\na,b,c\n", "cannot tell which of the columns"),
        ("rows.csv", "text,intent\nhi,greet\nso,chat\nbye,leave\n", 'of the columns "text", "intent"'),
    ],
    ids=[
        "workbook",
        "Parquet",
        "half a character",
        "Shift JIS",
        "no header",
        "two answers",
        "a label like a column",
    ],
)
def test_a_file_that_is_in_doubt_is_refused_with_the_cause(invoke, name, content, message):
    assert message in refusal(invoke(content, name=name))


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize(
    "table",
    [
        {"prompt": {"0": "q", "1": "r"}, "completion": {"0": "a", "1": None}},
        {"prompt": ["q", "r"], "completion": ["a", "b"]},
        {"version": 1, "data": [{"prompt": "q", "completion": "a"}] * 2},
    ],
    ids=["pandas", "lists", "wrapped"],
)
def test_a_table_inside_one_object_is_not_taken_for_a_row(invoke, name, table):
    assert "has all its rows inside one object" in refusal(invoke(json.dumps(table), name=name))


def test_rows_whose_cells_are_lists_are_still_rows(show):
    assert answers(show([{"prompt": ["q", "r"], "completion": ["a", "b"]}] * 2)) == ['["a", "b"]'] * 2


@pytest.mark.parametrize("name", ["semicolons.csv", "lines.jsonl"])
def test_joined_files_give_the_rows_of_each(tmp_path, name):
    rows = [{"prompt": "q", "completion": "a"}, {"prompt": "r", "completion": "b"}]
    (tmp_path / name).write_bytes(b"".join(FORMS[name][0]([row], encoding="utf-8-sig") for row in rows))
    assert [
        record.parse() for record in records_of(tmp_path / name) if record.problem != REPEATED_HEADER
    ] == rows


def test_a_failed_formula_is_empty_and_a_small_number_has_its_digits(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["prompt", "completion"], [0.00001, "#N/A"]):
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    assert rows_of(tmp_path / "a.xlsx") == [{"prompt": "0.00001", "completion": ""}]


def test_a_date_beyond_pythons_in_an_unused_column_is_harmless(show, tmp_path):
    table = pa.table({"prompt": ["q"], "completion": ["a"], "until": pa.array([2**31 - 1], pa.date32())})
    pq.write_table(table, tmp_path / "a.parquet")
    assert answers(show(None, name="a.parquet")) == ["a"]


def test_a_folder_with_a_test_file_beside_the_training_file_says_so(invoke, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all/train.csv").write_text("prompt,completion\nq,a\n")
    assert invoke(None, name="all").stderr == ""
    (tmp_path / "all/test.csv").write_text("prompt,completion\nq,a\n")
    assert "data.train has both train.csv and test.csv" in invoke(None, name="all").stderr
