"""Past a limit, an input is refused before it is held in memory."""

import gzip
import io
import json
import tracemalloc
import zipfile
from pathlib import Path
from unittest.mock import Mock

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from orchestrator.specs import parse_overrides
from tests.support.previews import chat, refusal
from tests.support.saving import workbook
from workers import limits
from workers.data.readers import read

MINIMAL = "model: {name: org/model}\ndata: {train: train.csv}\n"
GRID = ", ".join(f"{key}: {list(range(1, 200))}" for key in ("lora.r", "lora.alpha", "train.seed"))
LAUGHS = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(30)) + "]"


def refused(action):
    """The message, and the most bytes that Python held on the way."""
    tracemalloc.start()
    try:
        with pytest.raises(orc.InputError) as caught:
            action()
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 30_000_000, "more than 1,048,576 bytes"),
        (f"hooks: {LAUGHS}", "with its aliases written out"),
        (f"hooks: [&long {'x' * 20_000}, {'*long, ' * 100}]", "with its aliases written out"),
        ("hooks: " + "[" * 101 + "]" * 101, "nested more than 100 levels"),
        ("hooks: &self [*self]", "or contains itself"),
        ("sweep: {trials: 100001}", "more than 100,000 trials"),
        (f"sweep: {{search: grid, space: {{{GRID}}}}}", "more than 100,000 trials"),
    ],
    ids=["size", "aliases", "long aliases", "depth", "a loop", "trials", "a grid"],
)
@pytest.mark.slow
def test_a_spec_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(MINIMAL + text)
    said, peak = refused(lambda: orc.load_spec(tmp_path / "job.yaml"))
    assert message in said and peak < 10e6


@pytest.mark.slow
def test_the_limits_hold_for_overrides_and_for_dicts():
    assert "aliases written out" in refused(lambda: parse_overrides([f"hooks={LAUGHS}"]))[0]
    tree = {"model": {"name": "org/model"}}
    tree["data"] = tree
    assert "contains itself" in refused(lambda: orc.load_spec(tree))[0]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.csv.gz", 'prompt,completion\nq,a\nq,"', "x\n"),
        ("a.jsonl.gz", '{"text": "a"}\n{"text": "b"}\n{"text": "', "x"),
        ("a.json.gz", '[\n{"text": "a"},\n{"text": "', "x"),
        ("a.txt.gz", "a\n\n", "x" * 63 + "\n"),
    ],
    ids=["csv", "lines", "array", "text"],
)
def test_a_row_of_a_gigabyte_is_refused_after_a_small_part(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 2**16)
    monkeypatch.setattr("workers.data.readers.text._READ_BYTES", 2**14)
    megabyte = gzip.compress((filler * (2**20 // len(filler))).encode())
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + megabyte * 1024)
    said, peak = refused(lambda: list(read(str(tmp_path / name))))
    assert f"{name} line 3: a row has more than 65,536 characters" in said and peak < 10e6


@pytest.mark.parametrize(
    ("name", "before", "row", "after"),
    [
        ("a.csv", "prompt,completion\r\n", "q,%s", "\r\nq,a\r\n"),
        ("b.csv", "prompt,completion\n", 'q,"a\n%s"', ""),
        ("a.jsonl", '{"text": "a"}\n', '{"text": "%s"}', '\n{"text": "a"}\n'),
        ("a.json", "[\n", '{"text": "%s"}', ', {"text": "a"}]'),
        ("a.txt", "a\n", "%s", "\nb\n"),
    ],
)
def test_the_row_limit_is_exact(tmp_path, monkeypatch, name, before, row, after):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    filler = "é" * (1000 - len(row % ""))
    (tmp_path / name).write_bytes((before + row % filler + after).encode())
    assert any(filler in str(record.parse()) for record in read(str(tmp_path / name)))
    (tmp_path / name).write_bytes((before + row % f"{filler}x" + after).encode())
    with pytest.raises(orc.InputError, match="line 2: a row has more than 1,000 characters"):
        list(read(str(tmp_path / name)))


def test_a_workbooks_row_is_limited_over_all_its_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 20_000)
    (tmp_path / "a.xlsx").write_bytes(workbook({"A": [["a", "b"], ["x" * 10_000] * 2, ["x" * 10_001] * 2]}))
    with pytest.raises(orc.InputError, match="row 3: a row has more than 20,000 characters"):
        list(read(str(tmp_path / "a.xlsx")))


def test_a_long_row_of_an_array_is_parsed_only_a_few_times(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.data.readers.text._READ_BYTES", 2**16)
    monkeypatch.setattr("workers.data.readers.json_rows._DECODER", decoder := Mock(wraps=json.JSONDecoder()))
    (tmp_path / "a.json").write_text(json.dumps([{"text": "x" * 2**22}]))
    assert len(list(read(str(tmp_path / "a.json")))) == 1 and decoder.raw_decode.call_count < 10


@pytest.mark.slow
def test_a_huge_row_of_parquet_or_of_a_workbook_is_refused_unread(tmp_path):
    huge = "x" * 5 * limits.ROW_CHARACTERS
    pq.write_table(pa.table({"text": ["a", huge]}), tmp_path / "a.parquet", row_group_size=1)
    book = openpyxl.Workbook()
    book.active.append(["CELL"])
    book.save(small := io.BytesIO())
    with (
        zipfile.ZipFile(small) as old,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for part in old.namelist():
            new.writestr(part, old.read(part).replace(b"CELL", huge.encode()), compresslevel=1)
    for name in ("a.parquet", "a.xlsx"):
        said, peak = refused(lambda name=name: list(read(str(tmp_path / name))))
        assert "a row has more than 16,777,216 characters" in said and peak < 10e6


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("in_a_cell", [False, True])
def test_a_row_that_is_nested_too_deeply_is_a_bad_row(invoke, depth, in_a_cell):
    nested = "[" * depth + "]" * depth
    content = json.dumps(chat("q", "a")) + f'\n{{"messages": {json.dumps(nested) if in_a_cell else nested}}}'
    assert "line 2: the row is nested more than 100 levels" in refusal(invoke(content, "--json"))


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[3] / "docs/data.md").read_text().partition("## Limits")[2]
    assert f"{limits.ROW_CHARACTERS:,} characters" in manual and f"{limits.DEPTH} levels" in manual
    assert f"{limits.SPEC_BYTES >> 20} MiB, and {limits.SPEC_VALUES:,} values" in manual
    assert f"{limits.WORKBOOK_TEXT_BYTES >> 30} GiB" in manual and f"{limits.TRIALS:,} trials" in manual
