import json
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow as pa
import pytest

from orchestrator.dataprep.in_memory import save_rows
from workers.errors import InputError

ROWS = [
    {"messages": [{"role": "user", "content": "007"}], "note": "é", "size": 1},
    {"messages": [{"role": "user", "content": "NA"}], "note": None, "size": 2},
]


def saved(data, folder):
    return [json.loads(line) for line in Path(save_rows(data, str(folder))).read_text().splitlines()]


def test_the_same_rows_in_any_container_are_the_same_file(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    containers = [ROWS, iter(ROWS), table, pandas.DataFrame(ROWS), table.to_pandas(), datasets.Dataset(table)]
    containers.append(datasets.Dataset(table).with_format("numpy"))
    assert len({save_rows(data, str(tmp_path)) for data in containers}) == 1
    assert saved(ROWS, tmp_path) == ROWS
    assert save_rows(ROWS[::-1], str(tmp_path)) != save_rows(ROWS, str(tmp_path))


def test_a_missing_cell_is_empty_and_never_a_word(tmp_path):
    frame = pandas.DataFrame({"a": [np.nan], "b": pandas.array([None], "Int64"), "c": [pandas.NaT]})
    assert saved(frame, tmp_path) == saved([dict.fromkeys("abc", np.float32("nan"))], tmp_path)
    assert saved(frame, tmp_path) == [dict.fromkeys("abc")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("train.csv", "Set data.train to it"),
        ([], "has no rows"),
        (["text"], "row 0 is of type str"),
        ({"prompt": ["a"]}, "is of type dict"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), 'two columns named "a"'),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r'such as data\["train"\]'),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_rows_is_refused_and_leaves_no_file(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        save_rows(data, str(tmp_path))
    assert not list(tmp_path.glob(".data/*"))


def test_a_float32_gains_no_digits(tmp_path):
    table = pa.table({"score": pa.array([0.1, None], pa.float32())})
    frames = [table.to_pandas(types_mapper=kind) for kind in (None, pandas.ArrowDtype)]
    rows = [{"score": np.float32(0.1)}, {"score": None}]
    for data in (table, *frames, frames[0].astype("Float32"), datasets.Dataset(table), rows):
        assert saved(data, tmp_path) == [{"score": 0.1}, {"score": None}]
