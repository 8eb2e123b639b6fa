"""The header is the first full-width row, and no row below it goes uncounted."""

import json

import pytest

from orchestrator import InputError
from orchestrator.preflight.init_spec import write_initial_spec
from tests.support.previews import answers, refusal, texts
from tests.support.saving import rows_of, workbook


def saved(name, lines):
    if name.endswith(".xlsx"):
        return workbook({"A": [line.split(",") for line in lines]})
    return "\n".join(lines).replace(",", "\t" if name.endswith(".tsv") else ",")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
@pytest.mark.parametrize(
    "lines",
    [
        ["verb,noun", "ask,question", "question,answer", "reply,reply"],
        ["verb,noun", "", "question,answer", "", "reply,reply"],
        ["verb,noun", "ask,question", "", "question,answer", "reply,reply"],
        ["Glossary", "verb,noun", "question,answer"],
        [",verb,noun", "0,question,answer", "1,reply,reply"],
    ],
    ids=["plain", "double-spaced", "a gap", "a title", "pandas' index"],
)
def test_a_row_of_data_that_looks_like_a_header_is_data(invoke, show, name, lines):
    assert '"verb", "noun"' in refusal(invoke(saved(name, lines), name=name))
    examples = show(None, "data.columns={prompt: verb, completion: noun}", name=name)
    assert answers(examples) == [line.split(",")[-1] for line in lines if "," in line][1:]


@pytest.mark.parametrize("content", ["part,passage\nhead,a\nbody,b\nfoot,c\n", "part\nhead\nbody\nfoot\n"])
def test_pretraining_takes_no_cell_for_the_name_of_its_column(invoke, show, content):
    assert '"part"' in refusal(invoke(content, "task=pretrain", name="a.csv"))
    assert len(texts(show(None, "task=pretrain", "data.columns.text=part", name="a.csv"))) == 3


def test_a_name_between_commas_in_a_cell_does_not_make_a_header(invoke):
    content = "part\ttags\nhead\tbig, body, round\nfoot\tflat, wide, low\n"
    assert '"part", "tags"' in refusal(invoke(content, "task=pretrain", name="a.tsv"))


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("A\nB\nC\nD\nprompt,completion\nq,a", {"prompt": "q", "completion": "a"}),
        ("Tickets, May\n\nprompt,completion\nq,a", {"prompt": "q", "completion": "a"}),
        ("Open tickets, May\nprompt,completion\nq,a", {"prompt": "q", "completion": "a"}),
        ("Tickets, May\nBy Ann, May 3, 2024\n\nprompt,completion\nq,a", {"prompt": "q", "completion": "a"}),
        ("Text;\nprompt;completion\nq;a", {"prompt": "q", "completion": "a"}),
        ("Text\nprompt;completion\nq;a", {"prompt": "q", "completion": "a"}),
        (
            "By,me,\nOn,May,\nOf,x,\nid,prompt,completion\n1,q,a",
            {"id": "1", "prompt": "q", "completion": "a"},
        ),
        ("Poems\n\ntext\nroses", {"text": "roses"}),
        ("text\nred; blue", {"text": "red; blue"}),
        ('"prompt", "completion"\n"q, r", "a, b"', {"prompt": "q, r", "completion": "a, b"}),
    ],
)
def test_titles_are_left_out(tmp_path, content, row):
    (tmp_path / "a.csv").write_text(content)
    assert rows_of(tmp_path / "a.csv") == [row]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Text\nverb,noun\nask,question"),
        ("a.csv", "Text,\nverb,noun\nask,question"),
        ("a.csv", "Text\n\nverb;noun\nask;question"),
        ("a.tsv", "Text\nverb\tnoun\nask\tquestion"),
    ],
)
def test_a_title_that_is_a_usual_column_name_is_a_title(invoke, name, content):
    assert '"verb", "noun"' in refusal(invoke(content, "task=pretrain", name=name))


@pytest.mark.parametrize("cells", [["a|b", "c|d"], ["a", "b", "c\td", "e\tf"], ["a; b", "c; d"]])
def test_a_single_column_may_have_other_separators_in_its_cells(tmp_path, cells):
    (tmp_path / "a.csv").write_text("\n".join(["text", *cells]))
    assert rows_of(tmp_path / "a.csv") == [{"text": cell} for cell in cells]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_title_as_wide_as_the_table_is_refused_as_that(invoke, tiny, tmp_path, name):
    content = saved(name, ["Saved,2031", "question,answer", "q,a"])
    for overrides in ([], ["data.columns={prompt: question, completion: answer}"]):
        assert "2 is meant, delete the rows above it" in refusal(invoke(content, *overrides, name=name))
    with pytest.raises(InputError, match="2 is meant, delete the rows above it"):
        write_initial_spec(str(tmp_path / name), tiny(), tmp_path / "new.yaml")


def test_init_takes_a_header_of_names_though_a_row_could_be_one(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("verb,noun\nquestion,answer\nask,reply\n")
    _, (note,) = write_initial_spec(str(tmp_path / "a.csv"), tiny(), tmp_path / "new.yaml")
    assert "{prompt: verb, completion: noun}" in note
    assert "If line 2 is meant" in note


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_repeated_header_is_counted_and_stops_nothing(invoke, name):
    content = saved(name, ["question,answer", "q,a", "question,answer", "question,b"])
    done = invoke(content, "--json", name=name, command=("check",))
    data = json.loads(done.stdout)["data"]
    assert (done.exit_code, data["rows_read"], data["dropped"]) == (0, 3, {"repeated_header": 1})
