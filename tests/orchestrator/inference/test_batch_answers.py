"""`generate --output`: every row keeps its cells and gets its own answer, whatever interrupts the command."""

import csv
import datetime
import json
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.inference import answerer
from orchestrator.inference.batch_answers.saved import SavedAnswers
from orchestrator.inference.tuned_model import TunedModel
from tests.support import saving
from tests.support.finished import finished_run
from tests.support.tiny import WORDS
from tests.support.tiny_vision import noise
from workers.data.readers import read

PROMPTS = [" ".join(WORDS[: 1 + at % 3] + WORDS[at : at + 1]) for at in range(7)]


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch, tmp_path):
    monkeypatch.setitem(answerer.WINDOW_ROWS, "cpu", 3)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def asked(monkeypatch):
    """Makes the model answer with its prompt in capitals, and lists the prompts that reach it."""
    seen = []

    def echo(model, prompts, *_):
        texts = [model._tokenizer.decode(prompt.ids) for prompt in prompts]
        seen.extend(
            texts := [text.rpartition("<|user|>")[2].partition("<|end|>")[0].strip() for text in texts]
        )
        return [text.upper() for text in texts]

    monkeypatch.setattr(TunedModel, "_complete", echo)
    return seen


def put(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def prompts_file(name="rows.csv", prompts=PROMPTS):
    return put(name, saving.delimited([{"id": at, "prompt": text} for at, text in enumerate(prompts)]))


def names_here():
    return sorted(path.name for path in Path().iterdir())


def text_of(name):
    return Path(name).read_bytes().decode()


def rows_of(name):
    return [record.parse() for record in read(name)]


def sheet_of(name):
    return openpyxl.load_workbook(name).active


def command(run, *arguments, status=0):
    done = CliRunner().invoke(app, ["generate", run.path, *arguments])
    assert done.exit_code == status, (done.stderr, done.exception)
    return done


def interrupt(monkeypatch, run, file, output, event=None, **options):
    """Presses Ctrl-C once two windows have been saved."""
    append, windows = SavedAnswers.append, []

    def append_two(saved, window):
        append(saved, window)
        windows.append(window)
        if len(windows) == 2:
            if event:
                return event()
            raise KeyboardInterrupt
        return None

    with monkeypatch.context() as patch:
        patch.setattr(SavedAnswers, "append", append_two)
        if event:
            return orc.generate_file(run, file, output, **options)
        with pytest.raises(KeyboardInterrupt):
            orc.generate_file(run, file, output, **options)
    assert not Path(output).exists()
    return next(Path(f".{output}.partial").glob("*.answers"))


def test_each_row_gets_the_answer_that_its_prompt_gets_alone(trained):
    model = orc.open_model(trained)
    done = command(trained, "--file", prompts_file(), "--output", "out.csv", "--json")
    command(trained, "--file", "rows.csv", "--output", "base.jsonl", "--base", "--max-new-tokens", "3")
    base = [model.generate(text, base=True, max_new_tokens=3) for text in PROMPTS]
    assert [row["answer"] for row in rows_of("out.csv")] == list(map(model.generate, PROMPTS)) != base
    assert [row["answer"] for row in rows_of("base.jsonl")] == base and len(set(base)) > 1
    report = json.loads(done.stdout)
    assert (report["rows"], report["answered"], report["prompt_columns"]) == (7, 7, ["prompt"])
    assert names_here() == ["base.jsonl", "out.csv", "rows.csv"]


def test_a_classifier_adds_its_confidence_under_a_free_name(tiny, tmp_path):
    rows = [{"prompt": text, "completion": WORDS[at % 2]} for at, text in enumerate(PROMPTS)]
    run = finished_run(tiny(), tmp_path, {"task": "classify"}, rows, rows[:2])
    put("rows.csv", "text,label,Confidence\ncat,red,high\n,,none\nsun dog,,low\n")
    report = orc.generate_file(run, "rows.csv", "out.parquet")
    model, table = orc.open_model(run), pq.read_table("out.parquet").to_pydict()
    first, last = model.classify(["cat", "sun dog"])
    assert report.confidence_column == "confidence_2" and table["Confidence"] == ["high", "none", "low"]
    assert table["answer"] == [first.label, None, last.label]
    assert table["confidence_2"] == [pytest.approx(first.confidence), None, pytest.approx(last.confidence)]
    (printed,) = model.generate_file(put("one.txt", "cat"))
    assert printed == {"prompt": "cat", "answer": first.label, "confidence": pytest.approx(first.confidence)}
    with pytest.raises(orc.InputError, match="temperature has no use"):
        orc.generate_file(run, "rows.csv", "hot.csv", temperature=1.0)


@pytest.mark.acceptance
def test_a_row_is_answered_with_its_image(seeing):
    for number in range(2):
        noise(number).save(f"{number}.png")
    put("rows.csv", "id,ask,image\n1,one,0.png\n2,one,1.png\n3,one,gone.png\n")
    model, options = orc.open_model(seeing()), {"max_new_tokens": 8, "skip_bad_rows": True}
    for column, prompt in (("ask", "one"), ("image", "")):
        report = orc.generate_file(seeing(), "rows.csv", f"{column}.csv", column=column, **options)
        alone = [model.generate(prompt, images=[f"{number}.png"], max_new_tokens=8) for number in range(2)]
        with Path(report.path).open(encoding="utf-8-sig", newline="") as file:
            assert [row["answer"].removeprefix("'") for row in csv.DictReader(file)] == [*alone, ""]
        assert report.skipped == 1 and alone[0] != alone[1]


@pytest.mark.usefixtures("asked")
class TestColumns:
    def test_a_csv_keeps_its_separator_headings_and_cells(self, trained):
        lines = [
            ";note;prompt;note;ANSWER;answer_2",
            '007;1.50;cat;"a;""b""\nž";;=1+1',
            "1e5;;=2+3; +1 55 ;-5;x",
        ]
        put("rows.csv", "\r\n".join(lines))
        done = command(trained, "--file", "rows.csv", "--output", "out.csv")
        added = [";answer_3", ";CAT", ";'=2+3"]
        assert text_of("out.csv") == "\ufeff" + "".join(
            f"{a}{b}\r\n" for a, b in zip(lines, added, strict=True)
        )
        assert '"ANSWER" already, so the new one is "answer_3"' in done.stderr and '"answer_3"' in done.stdout

        report = orc.generate_file(trained, "rows.csv", "out.jsonl")
        names = ["column 1", "note", "prompt", "note_2", "ANSWER", "answer_2", "answer_3"]
        cells = ["1e5", "", "=2+3", " +1 55 ", "-5", "x", "=2+3"]
        assert list(rows_of("out.jsonl")[1].items()) == list(zip(names, cells, strict=True))
        assert '"column 1", "note_2"' in report.notes[-1]

        orc.generate_file(trained, "rows.csv", "out.xlsx")
        header, first, _ = sheet_of("out.xlsx")
        assert [cell.value for cell in header[:4]] == [None, "note", "prompt", "note"]
        assert [(first[at].value, first[at].data_type) for at in (0, 5)] == [("007", "s"), ("=1+1", "s")]

    def test_json_keeps_its_numbers_its_nesting_and_its_missing_keys(self, trained):
        lines = [
            '{"id": 12345678901234567890123, "prompt": "cat", "meta": {"a": [1.50, null, 1e400]}, "x": null}',
            '{"id": 2, "prompt": "-5", "late": "=1+1"}',
        ]
        orc.generate_file(trained, put("rows.jsonl", "\n".join(lines)), "out.jsonl")
        answered = [
            f'{line[:-1]}, "answer": "{text}"}}' for line, text in zip(lines, ["CAT", "-5"], strict=True)
        ]
        assert text_of("out.jsonl").splitlines() == answered
        report = orc.generate_file(trained, "rows.jsonl", "out.csv")
        assert list(csv.reader(text_of("out.csv").splitlines()))[1:] == [
            ["12345678901234567890123", "cat", '{"a": [1.50, null, 1e400]}', "", "", "CAT"],
            ["2", "-5", "", "", "'=1+1", "-5"],
        ]
        assert "apostrophe before 1 text" in report.notes[-1]

    def test_parquet_keeps_its_types(self, trained):
        columns = {
            "prompt": pa.array(["cat", "dog"] * 150).dictionary_encode(),
            "small": pa.array([7, None] * 150, pa.uint8()),
            "single": pa.array([0.1, float("inf")] * 150, pa.float32()),
            "price": pa.array([Decimal("1.50"), None] * 150, pa.decimal128(5, 2)),
            "at": pa.array([1, None] * 150, pa.timestamp("ns", "Europe/Prague")),
            "nested": pa.array([{"a": [1]}, None] * 150),
            "blob": pa.array([b"\xff", None] * 150),
        }
        pq.write_table(pa.table(columns, metadata={"by": "me"}), "rows.parquet")
        orc.generate_file(trained, "rows.parquet", "out.parquet")
        given, written = pq.read_table("rows.parquet"), pq.read_table("out.parquet")
        assert written.drop_columns("answer").equals(given) and written.schema.metadata == {b"by": b"me"}
        assert written["answer"].to_pylist() == ["CAT", "DOG"] * 150
        pq.write_table(given[:2], "two.parquet")
        orc.generate_file(trained, "two.parquet", "out.jsonl")
        assert text_of("out.jsonl").splitlines()[0] == (
            '{"prompt": "cat", "small": 7, "single": 0.1, "price": 1.50, '
            '"at": "1970-01-01 01:00:00.000000001+01:00", "nested": {"a": [1]}, '
            '"blob": "data:;base64,/w==", "answer": "CAT"}'
        )

    def test_a_workbook_keeps_its_types_and_number_formats(self, trained):
        day, book = datetime.datetime(2024, 5, 3), openpyxl.Workbook()
        book.active.append(["prompt", "zip", "price", "day", "ok", "error", "sum"])
        book.active.append(["cat", 7, 1.5, day, True, "#N/A", "=B2+1"])
        book.active.append([])
        book.active.append(["dog", *[None] * 6, "unheaded"])
        formats = {"B2": "000", "C2": "0.00", "D2": "dd.mm.yyyy"}
        for place, number_format in formats.items():
            book.active[place].number_format = number_format
        book.save("rows.xlsx")
        for output in ("out.xlsx", "out.csv", "out.parquet"):
            orc.generate_file(trained, "rows.xlsx", output)
        sheet = sheet_of("out.xlsx")
        assert list(sheet.values)[1:] == [
            ("cat", 7, 1.5, day, True, "#N/A", "=B2+1", None, "CAT"),
            (None,) * 9,
            ("dog", *[None] * 6, "unheaded", "DOG"),
        ]
        assert {place: sheet[place].number_format for place in formats} == formats
        assert text_of("out.csv").splitlines()[1] == "cat,007,1.50,2024-05-03,TRUE,#N/A,'=B2+1,,CAT"
        assert list(pq.read_table("out.parquet").to_pylist()[0].values())[1:5] == ["007", 1.5, day, True]

    def test_a_folder_of_files_has_the_columns_of_all(self, trained):
        Path("in").mkdir()
        put("in/a.csv", "A title\n\nprompt,id\ncat,1\nprompt,id\ndog,2\n")
        put("in/b.jsonl", '{"prompt": "sun", "who": "me"}')
        report = orc.generate_file(trained, "in", "out.csv")
        assert text_of("out.csv").split() == [
            "prompt,id,who,answer",
            "cat,1,,CAT",
            "dog,2,,DOG",
            "sun,,me,SUN",
        ]
        assert "what is above that is left out" in report.notes[0] and "repeats its header" in report.notes[1]


class TestPrompts:
    @pytest.mark.parametrize(
        ("name", "content"),
        [
            ("a.csv", "id,text\n1,cat\n2, \n,\n4,dog\n\n,\n"),
            ("a.csv", "utterance\ncat\n\n\ndog\n\n"),
            ("a.jsonl", '{"id": 1, "text": "cat"}\n{"id": 2}\n{}\n{"text": "dog"}'),
        ],
    )
    def test_a_row_with_an_empty_prompt_keeps_its_place(self, trained, asked, name, content):
        report = orc.generate_file(trained, put(name, content), "out.jsonl")
        assert [row["answer"] for row in rows_of("out.jsonl")] == ["CAT", None, None, "DOG"]
        assert (report.rows, report.empty, asked) == (4, 2, ["cat", "dog"])
        assert "No answer for 2 rows" in repr(report)

    def test_prompts_that_the_model_cannot_take_are_all_found_first(self, trained, asked):
        prompts_file(prompts=[*PROMPTS[:4], "cat " * 300, "dog", "a<|end|>"])
        said = command(trained, "--file", "rows.csv", "--output", "out.csv", status=2).stderr
        assert "rows.csv line 6: The prompt has" in said and "2 rows (rows.csv line 6, line 8)" in said
        assert not asked and names_here() == ["rows.csv"]
        command(trained, "--file", "rows.csv", "--output", "out.csv", "--skip-bad-rows")
        assert [row["answer"] for row in rows_of("out.csv")] == [*map(str.upper, PROMPTS[:4]), "", "DOG", ""]

    def test_a_column_is_named_where_none_is_clearly_the_prompt(self, trained, asked):
        put("rows.csv", "Subject,Body,system\ncat,dog,billing\n")
        put("twice.csv", "prompt,prompt\none,two\n")
        with pytest.raises(orc.InputError, match="name it with --column"):
            orc.generate_file(trained, "rows.csv", "out.csv")
        with pytest.raises(orc.InputError, match='Did you mean "Body"'):
            orc.generate_file(trained, "rows.csv", "out.csv", column="Bodi")
        with pytest.raises(orc.InputError, match='two columns are named "prompt"'):
            orc.generate_file(trained, "twice.csv", "out.csv")
        assert orc.generate_file(trained, "rows.csv", "out.csv", column="body").prompt_columns == ["Body"]
        orc.generate_file(trained, "twice.csv", "second.csv", column="prompt_2")
        command(trained, "--file", "rows.csv", "--column", "Subject")
        assert asked == ["dog", "two", "cat"]

    def test_a_column_that_the_run_never_saw_is_kept_and_not_shown(self, trained, asked):
        report = orc.generate_file(trained, put("a.csv", "code,prompt,completion\n007,cat,no\n"), "out.csv")
        assert text_of("out.csv").split()[1] == "007,cat,no,CAT" and asked == ["cat"]
        assert 'shown only the column "prompt"' in repr(report)
        with pytest.raises(orc.InputError, match='"code" seems to hold'):  # where no note could say so
            list(orc.open_model(trained).generate_file("a.csv"))

    def test_a_sheet_is_named_where_several_have_prompts(self, trained, asked):
        sheets = {"Notes": [["Read me"]], "May": [["prompt"], ["cat"]]}
        orc.generate_file(trained, put("one.xlsx", saving.workbook(sheets)), "one.csv")
        put("two.xlsx", saving.workbook(sheets | {"June": [["prompt"], ["dog"]]}))
        assert '--sheet "May"' in command(trained, "--file", "two.xlsx", "--output", "a.csv", status=2).stderr
        command(trained, "--file", "two.xlsx", "--output", "a.csv", "--sheet", "June")
        assert asked == ["cat", "dog"]

    def test_the_lines_of_a_text_file_are_its_rows(self, trained, asked):
        orc.generate_file(trained, put("a.txt", "cat\ndog\n\nsun\n"), "out.csv")
        assert text_of("out.csv").split() == ["prompt,answer", "cat,CAT", "dog,DOG", "sun,SUN"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--file rows.csv --output rows.csv", "exists already"),
        ("--file rows.csv --output out.xls", "names no format"),
        ("--file missing.csv --output out.csv", "does not exist"),
        ("--file header.csv --output out.csv", "has no prompts"),
        ("--file ragged.csv --output out.csv", "line 3: 3 cells, but the header has 2"),
        ("--file long.csv --output out.xlsx", 'line 2: column "id" has more than the 32,767'),
        ("--file rows.csv --output out.csv --sheet May", "not a workbook"),
        ("--file rows.csv --output out.csv --seed 1", "Set a temperature"),
        ("--file rows.csv --output out.csv --temperature 0.00001", "Give 0"),
        ("--file rows.csv --skip-bad-rows", "Name one with --output"),
        ("cat --output out.csv", "Name one with --file"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_loaded(trained, monkeypatch, arguments, cause):
    monkeypatch.setattr(TunedModel, "__init__", lambda *_: pytest.fail("The model was loaded."))
    put("header.csv", "id,prompt\n")
    put("ragged.csv", "id,prompt\n1,cat\n2,cat,dog\n3,sun\n")
    put("long.csv", f"id,prompt\n{'1' * 40_000},cat\n")
    before, names = text_of(prompts_file()), names_here()
    assert cause in command(trained, *arguments.split(), status=2).stderr
    assert names_here() == names and text_of("rows.csv") == before


class TestGoingOn:
    def test_an_interrupted_command_ends_with_the_samples_of_an_unbroken_one(self, trained, monkeypatch):
        prompts_file(prompts=["cat"] * 10)
        orc.generate_file(trained, "rows.csv", "whole.csv", temperature=2.0)
        orc.generate_file(trained, "rows.csv", "other.csv", temperature=2.0, seed=1)
        saved = interrupt(monkeypatch, trained, "rows.csv", "out.csv", temperature=2.0)
        saved.write_bytes(saved.read_bytes()[:-1])  # the second line is torn
        assert orc.generate_file(trained, "rows.csv", "out.csv", temperature=2.0).resumed == 3
        assert text_of("out.csv") == text_of("whole.csv") != text_of("other.csv")
        assert len({row["answer"] for row in rows_of("out.csv")}) > 3
        assert not saved.parent.exists()

    def test_answers_for_other_prompts_weights_or_options_are_kept_apart(self, trained, monkeypatch, asked):
        def first_asked(file="rows.csv", **options):
            asked.clear()
            interrupt(monkeypatch, "adapter", file, "out.csv", **options)
            return asked[0]

        shutil.copytree(trained.best.path, "adapter")
        shutil.copy(Path(trained.path, "generation.json"), "adapter")
        prompts_file(prompts=[f"cat {number}" for number in range(20)])
        prompts_file("edited.csv", [*(f"cat {number}" for number in range(19)), "dog"])
        changes = [{}, {"base": True}, {"max_new_tokens": 2}, {"temperature": 1.0}, {"file": "edited.csv"}]
        assert [first_asked(**change) for change in changes] == ["cat 0"] * len(changes)
        assert first_asked() == "cat 6"
        weights = "adapter/adapter_model.safetensors"
        save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights)
        report = orc.generate_file("adapter", "rows.csv", "out.csv")
        assert report.resumed == 0 and "Starting at the first row" in repr(report)

    @pytest.mark.usefixtures("asked")
    def test_a_second_command_is_refused_and_the_first_ends_well(self, trained, monkeypatch):
        def second():
            with pytest.raises(orc.InputError, match="Another command is writing"):
                orc.generate_file(trained, "rows.csv", "out.csv")

        interrupt(monkeypatch, trained, prompts_file(), "out.csv", second)
        assert [row["answer"] for row in rows_of("out.csv")] == list(map(str.upper, PROMPTS))

    def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_answers(self, trained, monkeypatch, asked):
        with pytest.raises(orc.InputError, match="exists already"):
            interrupt(monkeypatch, trained, prompts_file(), "out.csv", lambda: put("out.csv", "mine"))
        assert Path("out.csv").rename("mine.csv").read_text() == "mine"
        assert orc.generate_file(trained, "rows.csv", "out.csv").resumed == len(asked) == 7

    @pytest.mark.usefixtures("asked")
    def test_an_input_that_changes_meanwhile_is_not_mixed_with_the_answers(self, trained, monkeypatch):
        def edit():
            prompts_file(prompts=PROMPTS[1:])

        with pytest.raises(orc.InputError, match="was changed"):
            interrupt(monkeypatch, trained, prompts_file(), "out.csv", edit)
        orc.generate_file(trained, "rows.csv", "out.csv")
        assert [row["answer"] for row in rows_of("out.csv")] == list(map(str.upper, PROMPTS[1:]))

    @pytest.mark.acceptance
    def test_a_killed_command_goes_on(self, trained, monkeypatch):
        monkeypatch.setitem(answerer.WINDOW_ROWS, "cpu", 64)
        prompts_file(prompts=[f"cat {number}" for number in range(1000)])
        arguments = ["--file", "rows.csv", "--temperature", "1", "--json", "--output"]
        with subprocess.Popen(
            [sys.executable, "-m", "orchestrator", "generate", trained.path, *arguments, "out.csv"]
        ) as process:
            while process.poll() is None and not any(map(os.path.getsize, Path().glob(".*/*.answers"))):
                time.sleep(0.01)
            process.kill()
        assert 0 < json.loads(command(trained, *arguments, "out.csv").stdout)["resumed"] < 1000
        command(trained, *arguments, "whole.csv")
        assert text_of("out.csv") == text_of("whole.csv")


@pytest.mark.acceptance
@pytest.mark.parametrize("output", ["csv", "jsonl", "parquet", "xlsx"])
def test_ten_times_the_rows_take_no_more_memory(trained, monkeypatch, output):
    """Counts Python's own allocations, beside which a model's would hide a list of all rows."""
    monkeypatch.setitem(answerer.WINDOW_ROWS, "cpu", 16)
    monkeypatch.setattr("orchestrator.inference.table_files.parquet.GROUP_ROWS", 16)
    peaks = []
    for count in (1, 60, 600):  # the first imports what is needed
        put("rows.csv", saving.delimited([{"prompt": "cat", "id": f"{at:30000}"} for at in range(count)]))
        tracemalloc.start()
        orc.generate_file(trained, "rows.csv", f"{count}.{output}", max_new_tokens=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1] < Path("rows.csv").stat().st_size
