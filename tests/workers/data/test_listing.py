"""Which files a folder or a glob stands for, and that none of `data.eval` is among those trained on."""

import gzip
import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from tests.support.previews import answers
from workers.data.sources import list_sources
from workers.errors import InputError
from workers.sections import Data


@pytest.fixture
def folder(tmp_path):
    write(folder := tmp_path / "d", "a.jsonl", "b.jsonl", "kept.jsonl")
    return folder


def write(folder, *names):
    """Each one's answer is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"prompt": "q", "completion": name}) + "\n")


def trained(train, held_out=None):
    """The names of the training files, and the notes on them."""
    sources = list_sources(Data(**json.loads(json.dumps({"train": train, "eval": held_out}, default=str))))
    return [Path(source.path).name for source in sources if not source.held_out], " ".join(sources[0].notes)


@pytest.mark.parametrize(
    "train", [["d"], ["d/*.jsonl"], ["**/d/*"], ["d/a.jsonl", "d/b.jsonl", "d/kept.jsonl"]]
)
@pytest.mark.parametrize("held_out", ["d/kept.jsonl", "d/k*", "d/../d/kept.jsonl", "link.jsonl", "copies"])
def test_held_out_files_are_not_trained_on_however_they_are_named(tmp_path, folder, train, held_out):
    (tmp_path / "link.jsonl").symlink_to(folder / "kept.jsonl")
    (tmp_path / "copies").mkdir()
    shutil.copy(folder / "kept.jsonl", tmp_path / "copies/other.jsonl")
    train = [tmp_path / path for path in train]
    assert trained(train) == (["a.jsonl", "b.jsonl", "kept.jsonl"], "")
    names, notes = trained(train, tmp_path / held_out)
    assert names == ["a.jsonl", "b.jsonl"] and "kept.jsonl, which data.eval has" in notes


def test_preview_shows_no_row_of_a_held_out_file(show, folder):
    assert "kept.jsonl" in answers(show(None, name="d/*.jsonl"))
    assert answers(show(None, f"data.eval={folder}/kept.jsonl", name="d/*.jsonl")) == ["a.jsonl", "b.jsonl"]


def test_a_file_of_the_same_size_is_not_taken_for_the_held_out_one(folder):
    assert trained(folder, folder / "b.jsonl")[0] == ["a.jsonl", "kept.jsonl"]


def test_a_held_out_table_is_not_trained_on_in_another_format(tmp_path, folder):
    (tmp_path / "kept.csv").write_text("prompt,completion\nq,kept.jsonl\n")
    assert trained(folder, tmp_path / "kept.csv")[0] == ["a.jsonl", "b.jsonl"]


def test_training_on_nothing_but_held_out_files_is_refused(folder):
    with pytest.raises(InputError, match=r"data\.train: it has only files of data\.eval, such as .*a\.jsonl"):
        trained(folder / "a.jsonl", folder)
    with pytest.raises(InputError, match="an entry with a share has only"):
        trained([{"path": folder / "a.jsonl", "share": 0.5}, folder / "b.jsonl"], folder / "a.jsonl")


def test_one_sheet_of_a_workbook_may_be_trained_on_and_another_held_out(tmp_path):
    openpyxl.Workbook().save(book := tmp_path / "all.xlsx")
    assert trained({"path": book, "sheet": "one"}, {"path": book, "sheet": "two"})[0] == ["all.xlsx"]
    for train in (book, {"path": book, "sheet": "Two"}):
        with pytest.raises(InputError, match="only files of"):
            trained(train, {"path": book, "sheet": "two"})


def test_a_test_file_beside_the_training_file_is_pointed_out_until_it_is_held_out(folder):
    write(folder, "train.jsonl", "test.jsonl")
    assert "has both train.jsonl and test.jsonl" in trained(folder)[1]
    assert "has both" not in trained(folder, folder / "test.jsonl")[1]


def test_a_folder_names_the_folders_and_files_that_it_leaves_out_if_they_may_hold_rows(folder):
    write(
        folder,
        "2025/march/c.jsonl",
        "d.jsonl.7z",
        "pictures/a.png",
        "README.md",
        ".cache/e.jsonl",
        "_SUCCESS",
        "_f.jsonl",
    )
    names, notes = trained(folder)
    assert names == ["a.jsonl", "b.jsonl", "kept.jsonl"]
    assert "without 2025/. List a folder" in notes and "without d.jsonl.7z. To add" in notes
    assert "without _f.jsonl. List a file" in notes and notes.count("without") == 3


def test_a_glob_names_the_folders_that_it_matches_unless_it_reads_them(folder):
    write(folder, "more/c.jsonl")
    assert "without more/." in trained(folder / "*")[1]
    assert trained(folder / "**") == (["a.jsonl", "b.jsonl", "kept.jsonl", "c.jsonl"], "")


def test_a_glob_follows_a_link_to_a_folder(tmp_path, folder):
    (tmp_path / "all").mkdir()
    (tmp_path / "all/linked").symlink_to(folder)
    assert trained(tmp_path / "all/*/a.jsonl")[0] == ["a.jsonl"]


def test_a_folder_of_folders_is_refused_with_their_names(tmp_path, folder):
    with pytest.raises(InputError, match=r"has no data file, only d/\. Name a folder in it"):
        trained(tmp_path)


def test_a_folder_has_each_table_once_and_files_that_only_share_a_name_both(folder):
    (folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes()))
    (folder / "a.csv").write_text("prompt,completion\nq,a.jsonl\n")
    (folder / "b.csv").write_text("prompt,completion\nq,other\n")
    names, notes = trained(folder)
    assert names == ["a.jsonl", "b.csv", "b.jsonl", "kept.jsonl"] and "without a.csv, a.jsonl.gz:" in notes
