"""`generate`: the model sees the tokens that training would put before the reply."""

import json

import pytest
import torch
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.inference import tuned_model
from orchestrator.preflight.preview import preview
from orchestrator.run_folder.folder import read_identity, read_spec, write_spec
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from workers.data.sources import find_sources
from workers.storage import Folder

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CHAT = [{"role": "user", "content": "one"}, CALL, {"role": "tool", "content": "2"}]


@pytest.fixture
def seen(monkeypatch):
    """The prompts that reach the model."""
    prompts, generate = [], tuned_model.generate

    def watched(network, batch, *rest, **options):
        prompts.extend(batch)
        return generate(network, batch, *rest, **options)

    monkeypatch.setattr(tuned_model, "generate", watched)
    return prompts


def say(run, *arguments, typed=None, status=0):
    done = CliRunner().invoke(app, ["generate", run.path, *map(str, arguments)], input=typed)
    assert done.exit_code == status, (done.stderr, done.exception)
    return done.stderr if status else done.stdout


def before_the_last_reply(spec):
    (example,) = preview(spec, find_sources(spec.data), 1)
    ids, weights = example.sequences[-1].input_ids, example.sequences[-1].weights
    return ids[: len(weights) - weights[::-1].index(0)]


@pytest.mark.parametrize(
    ("row", "answer", "settings"),
    [
        ({"prompt": "cat"}, {"completion": "no"}, {"data.system": "sun"}),
        ({"prompt": "cat"}, {"completion": "no"}, {"model.chat_template": "none"}),
        ({"instruction": "cat", "input": "dog"}, {"output": "no"}, {}),
        (
            {"id": 1, "text": "cat"},
            {"label": "no"},
            {"data.columns": {"prompt": "text", "completion": "label"}},
        ),
        (
            {"a": "cat", "b": "dog"},
            {"c": "no"},
            {"data.format": {"prompt": "{a}: {b}", "completion": "{c}!"}},
        ),
        (
            {"messages": CHAT, "tools": TOOLS},
            {"messages": [*CHAT, {"role": "assistant", "content": "two"}]},
            {"model.chat_template": "chatml"},
        ),
    ],
    ids=["system", "no template", "alpaca", "mapped", "formatted", "tools"],
)
def test_a_file_of_prompts_is_rendered_as_in_training(tiny, tmp_path, seen, row, answer, settings):
    reading = {key: value for key, value in settings.items() if key in ("data.columns", "data.format")}
    run = finished_run(
        tiny("long"), tmp_path, {key: settings[key] for key in settings.keys() - reading.keys()}
    )
    whole = tiny_data.write_jsonl(tmp_path / "whole.jsonl", [row | answer])
    spec = read_spec(folder := Folder(run.path)).with_params(
        reading | {"data.train": whole, "data.eval": None}
    )
    write_spec(folder, read_identity(folder), spec)
    model = orc.open_model(run)
    for file in (whole, tiny_data.write_jsonl(tmp_path / "asked.jsonl", [row])):
        assert len(list(model.generate_file(file))) == 1
    assert seen == [before_the_last_reply(spec)] * 2


def test_a_prompt_a_file_and_the_sdk_give_the_same_answers(trained, tmp_path):
    prompts = ["one two three", "cat", "no sun"]
    (tmp_path / "prompts.txt").write_text("{}\n{}\n\n{}".format(*prompts))
    rows = [
        json.loads(line) for line in say(trained, "--file", tmp_path / "prompts.txt", "--json").splitlines()
    ]
    assert rows == [{"prompt": one, "answer": trained.generate(one)} for one in prompts]
    assert say(trained, "cat") == rows[1]["answer"] + "\n" != say(trained, "cat", "--base")


def test_an_answer_streams_in_pieces_that_add_up_to_it(trained):
    model, pieces = orc.open_model(trained), []
    for base in (False, True):  # the base writes broken characters
        answer = model.generate("cat", max_new_tokens=30, base=base, on_text=pieces.append)
        assert "".join(pieces) == answer and len(pieces) > 1
        pieces.clear()
    torch.manual_seed(0)
    assert model.generate("cat", temperature=2.0) != model.generate("cat") == trained.generate("cat")


def test_a_chat_remembers_its_turns_until_it_starts_again(trained, seen):
    rows = list(map(json.loads, say(trained, "--json", typed="cat\n\ndog\n/new\ndog\n").splitlines()))
    texts = [tiny_data.tokenizer().decode(ids) for ids in seen]
    assert texts[1].startswith(f"{texts[0]}{rows[0]['answer']}<|end|>") and "cat" not in texts[2]


def test_the_base_of_a_run_of_all_weights_is_the_model_that_it_began_as(tiny, tmp_path):
    model = orc.open_model(finished_run(tiny(), tmp_path, {"lora": None, "train.lr": 0.02}))
    untuned = orc.open_model(tiny()).generate("cat", max_new_tokens=6)
    assert model.generate("cat", base=True) == untuned != model.generate("cat")


def test_a_bad_prompt_is_named_before_any_answer(trained, tmp_path, seen):
    assert "context is 256" in say(trained, "cat " * 300, status=2)
    assert "empty" in say(trained, "", status=2)
    (tmp_path / "prompts.csv").write_text("prompt,id\ncat,1\n,2\n")
    assert "prompts.csv line 3" in say(trained, "--file", tmp_path / "prompts.csv", status=2)
    assert not seen
