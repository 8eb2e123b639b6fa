"""Numbers reach the tokenizer as they were written, and class labels as their names."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.previews import answers, refusal, texts
from tests.support.saving import rows_of

NUMBERS = '{"cost": 2.50, "deep": [[1e400, -0, 1E-7, 0.1000000000000000000001]], "plain": [0.5, 3, "2.50"]}'


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_numbers_in_an_answer_are_as_written_at_any_depth(show, name):
    assert answers(show(f'{{"prompt": "q", "completion": {NUMBERS}}}', name=name)) == [NUMBERS]
    assert json.dumps(json.loads(NUMBERS)) != NUMBERS


@pytest.mark.parametrize("arguments", [NUMBERS, json.dumps(NUMBERS)], ids=["an object", "JSON text"])
def test_numbers_in_a_tool_call_are_as_written(show, arguments):
    call = f'{{"type": "function", "function": {{"name": "pay", "arguments": {arguments}}}}}'
    reply = f'{{"role": "assistant", "tool_calls": [{call}]}}'
    row = f'{{"messages": [{{"role": "user", "content": "q"}}, {reply}]}}'
    assert NUMBERS in answers(show(row, "model.chat_template=chatml"))[0]


@pytest.mark.parametrize("fields", ['"completion": "a", "completion": "b"', '"completion": {"n": 1, "n": 2}'])
def test_a_key_with_two_values_makes_a_bad_row(invoke, show, fields):
    content = f'{{"prompt": "q", "completion": "c", "completion": "c"}}\n{{"prompt": "r", {fields}}}'
    assert "line 2: an object has the key" in refusal(invoke(content))
    assert answers(show(content, "data.bad_rows=skip")) == ["c"]


def test_records_that_only_share_keys_with_a_chat_log_stay_as_written(show):
    records = [
        '{"model": "K2", "input": "230 V"}',
        '[{"parts": ["bolt"]}]',
        '[{"type": "text", "name": "to"}]',
    ]
    shown = texts(show([{"prompt": record, "completion": record} for record in records]))
    assert [text.count(record) for text, record in zip(shown, records, strict=True)] == [2, 2, 2]


def test_parquets_short_floats_and_decimals_keep_their_digits_at_any_depth(show, tmp_path):
    kind = pa.struct({"p": pa.list_(pa.float32()), "cost": pa.decimal128(5, 2)})
    column = pa.array([{"p": [0.1, 2.0], "cost": Decimal("2.50")}], kind)
    pq.write_table(pa.table({"prompt": ["q"], "completion": column}), tmp_path / "a.parquet")
    assert answers(show(None, name="a.parquet")) == ['{"p": [0.1, 2.0], "cost": 2.50}']


def test_class_labels_are_read_as_their_names(tmp_path):
    from datasets import ClassLabel, Dataset, Features, List, Value

    label = ClassLabel(names=["refund", "delay"])
    features = Features(
        prompt=Value("int8"), completion=label, spans=List({"kind": label, "at": Value("int8")})
    )
    columns = {"prompt": [0, 1], "completion": [1, -1], "spans": [[{"kind": 0, "at": 1}], []]}
    Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == [
        {"prompt": 0, "completion": "delay", "spans": [{"kind": "refund", "at": 1}]},
        {"prompt": 1, "completion": None, "spans": []},
    ]


def test_parquet_with_two_columns_of_one_name_is_refused(invoke, tmp_path):
    table = pa.table([["q"], ["a"], ["b"]], names=["prompt", "completion", "completion"])
    pq.write_table(table, tmp_path / "a.parquet")
    assert 'two columns are named "completion"' in refusal(invoke(None, name="a.parquet"))
