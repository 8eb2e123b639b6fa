"""Public data sets as they are published, with a real tokenizer, and a file of a million rows."""

import csv
import json

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from workers.data.readers import read

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def column(name):
    return lambda text: [[row[name]] for row in csv.DictReader(text.splitlines(keepends=True))]


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def openai_replies(text):
    def written(message):
        calls = [call["function"] for call in message.get("tool_calls") or []]
        calls = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in calls]
        calls = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
        return "\n".join(filter(None, [message.get("content"), *calls]))

    return [
        [written(one) for one in row["messages"] if one["role"] == "assistant" and one.get("weight", 1)]
        for row in lines(text)
    ]


def sharegpt_replies(text):
    return [
        [one["value"] for one in row["conversations"] if one["from"] == "gpt"] for row in json.loads(text)
    ]


TOOLS = ["model.chat_template=chatml", "data.max_length=16384"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETS = {
    "gsm8k/train.jsonl": ([], lambda text: [[row["answer"]] for row in lines(text)]),
    "banking77/train.csv": (["data.columns={prompt: text, completion: category}"], column("category")),
    "e2e/devset.csv": (["data.columns={prompt: mr, completion: ref}"], column("ref")),
    "sharegpt/conversations.json": ([], sharegpt_replies),
    "tool-calls/train.jsonl": (TOOLS, openai_replies),
    "tool-calls/eval.jsonl": (TOOLS, openai_replies),
    "agent-chats/train.jsonl": (TOOLS, openai_replies),
}


def preview(tmp_path, file, settings):
    """With a longer context than the model has, which four of the agents' chats need."""
    AutoConfig.from_pretrained(MODEL, max_position_embeddings=16384).save_pretrained(tmp_path / "model")
    spec = {"model": {"name": "./model", "tokenizer": MODEL}, "data": {"train": str(file)}}
    (tmp_path / "job.json").write_text(json.dumps(spec))
    done = CliRunner().invoke(app, ["preview", f"{tmp_path}/job.json", "--json", "--rows", "all", *settings])
    assert done.exit_code == 0 and "Dropped" not in done.stderr, done.stderr
    return [row["sequences"] for row in lines(done.stdout)]


@pytest.mark.parametrize("name", SETS)
def test_exactly_the_replies_of_every_row_are_trained(public, tmp_path, name):
    settings, replies = SETS[name]
    examples = preview(tmp_path, public / name, settings)
    trained = [[span for one in example for span in one["trained"]] for example in examples]
    expected = replies((public / name).read_bytes().decode("utf-8-sig"))
    assert trained == [[f"{reply}<|im_end|>" for reply in row] for row in expected]


def test_all_of_a_plain_text_is_trained(public, tmp_path):
    examples = preview(tmp_path, file := public / "shakespeare/input.txt", [])
    paragraphs = [one["text"].removesuffix("<|im_end|>") for (one,) in examples]
    assert paragraphs == [part.strip("\n") for part in file.read_text().split("\n\n")]


def test_csv_spectrum_reads_as_its_expected_rows(public):
    files = sorted(public.glob("csv-spectrum/csvs/*.csv"))
    assert len(files) >= 11
    for file in files:
        expected = json.loads((public / f"csv-spectrum/json/{file.stem}.json").read_bytes())
        assert [record.parse() for record in read(str(file))] == expected, file.name


def test_a_bad_row_at_line_900000_is_named_or_counted(tiny, tmp_path):
    with (file := tmp_path / "big.csv").open("w") as stream:
        stream.write("prompt,completion\n")
        stream.writelines(f"{line},{'yes' * (line != 900_000)}\n" for line in range(2, 1_000_002))
    spec = {"output": tmp_path, "model": {"name": tiny()}, "data": {"train": file, "max_eval_rows": 8}}
    spec["train"] = {"max_steps": 2}
    with pytest.raises(orc.InputError, match=r'big\.csv line 900000: column "completion" is empty'):
        orc.run(spec)
    run = orc.run(orc.load_spec(spec, {"data.bad_rows": "skip"}))
    assert (run.status, run.data.rows_read, run.data.dropped) == ("finished", 1_000_000, {"empty": 1})
    assert run.data.train_rows + run.data.eval_rows + run.data.unused["data.max_eval_rows"] == 999_999
