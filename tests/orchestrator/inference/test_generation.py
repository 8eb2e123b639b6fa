"""`generate`: the model gets the tokens that training would, and gives the text that was scored."""

import json
from pathlib import Path

import pandas
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.preflight.preview import preview
from orchestrator.run_folder.folder import read_identity, read_spec, write_spec
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.previews import THINKING
from tests.workers.model.test_special_tokens import CHATML
from workers.data.sources import find_sources
from workers.generation import decoding
from workers.generation.pyfunc import PyfuncModel
from workers.storage import Folder

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CHAT = [{"role": "user", "content": "one"}, CALL, {"role": "tool", "content": "2"}]


@pytest.fixture
def prompts_sent(monkeypatch):
    """The prompts that reach the model."""
    prompts, generate = [], decoding.generate

    def watched(model, batch, *rest, **options):
        prompts.extend(batch)
        return generate(model, batch, *rest, **options)

    monkeypatch.setattr(decoding, "generate", watched)
    return prompts


def say(run, *arguments, typed=None, status=0):
    done = CliRunner().invoke(app, ["generate", run.path, *map(str, arguments)], input=typed)
    assert done.exit_code == status, (done.stderr, done.exception)
    return done.stderr if status else done.stdout


def before_the_last_reply(spec):
    (example,) = preview(spec, find_sources(spec.data), 1)
    ids, weights = example.sequences[-1].input_ids, example.sequences[-1].weights
    return ids[: len(weights) - weights[::-1].index(0)]


@pytest.mark.slow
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
def test_a_file_of_prompts_is_rendered_as_in_training(tiny, tmp_path, prompts_sent, row, answer, settings):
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
    for file in (whole, tiny_data.write_jsonl(tmp_path / "prompts.jsonl", [row])):
        assert len(list(model.generate_file(file))) == 1
    assert prompts_sent == [before_the_last_reply(spec)] * 2


@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_every_way_to_generate_gives_the_text_that_was_scored(tiny, tmp_path, quantization):
    (template := tmp_path / "chat.jinja").write_text(THINKING)
    settings = {"model.chat_template": str(template), "model.quantization": quantization}
    settings |= {"train.max_steps": 40, "train.lr": 0.03, "train.select": "last", "lora.r": 8}
    settings |= {"eval.metrics": ["exact_match"], "eval.generation.max_new_tokens": 30}
    rows = [{"prompt": word, "completion": tiny_data.WORDS[i - 1]} for i, word in enumerate(tiny_data.WORDS)]
    run = finished_run(tiny(), tmp_path, settings, rows, rows)
    table = pq.read_table(Path(run.path, "trials", run.best.id, "eval.parquet")).to_pydict()
    prompts, scored = table["prompt"], table["answer"]
    model = orc.open_model(run)
    registered = PyfuncModel(run.best.path, json.loads(Path(run.path, "generation.json").read_text()))

    assert run.generate(prompts) == registered.predict(prompts) == scored
    assert [row["answer"] for row in model.generate_file(tmp_path / "eval.jsonl")] == scored
    for prompt, text in zip(prompts, scored, strict=True):
        pieces = []
        assert model.generate(prompt, on_text=pieces.append) == "".join(pieces) == text
    assert say(run, prompts[0]) == scored[0] + "\n"
    assert orc.evaluate(run).scores["exact_match"].tuned.value == run.best.metrics["exact_match"]
    # The control: the model does write the prefix, and a part of it is shown as it is.
    assert any(scored) and not any("<think>" in text for text in scored)
    pieces = []
    cut = model.generate(prompts[0], max_new_tokens=3, on_text=pieces.append)
    assert cut and "<think>".startswith(cut) and pieces == [cut]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        pytest.param("llama", {"lora": None}, marks=pytest.mark.slow),
        pytest.param("llama", {"model.quantization": "nf4"}, marks=pytest.mark.slow),
        pytest.param("llama", {"lora.modules_to_save": ["embed_tokens"]}, marks=pytest.mark.slow),
        pytest.param("gpt2", CHATML, marks=pytest.mark.slow),
    ],
    ids=["adapter", "all weights", "quantized", "trained embeddings", "gpt2 with new tokens"],
)
@pytest.mark.slow
def test_a_bf16_run_generates_from_the_logits_that_evaluation_has(
    tiny, tmp_path, monkeypatch, architecture, settings
):
    settings = settings | {"model.dtype": "bf16", "train.lr": 0.02, "eval.metrics": ["exact_match"]}
    run = finished_run(
        tiny(architecture), tmp_path, settings, held_out=[{"prompt": "cat", "completion": "no"}]
    )
    logits, generate = [], decoding.generate

    def record(_ids, scores):
        logits[-1].append(scores.clone())
        return scores

    def watched(*arguments, **options):
        logits.append([])
        return generate(*arguments, logits_processor=[record], **options)

    monkeypatch.setattr(decoding, "generate", watched)
    orc.evaluate(run, overrides={"model.dtype": "fp32"})
    orc.evaluate(run)
    run.generate("cat")
    _, in_fp32, _, evaluated, generated = map(torch.cat, logits)  # an evaluation begins with the base
    assert torch.equal(generated, evaluated) and not torch.equal(generated, in_fp32)


def test_a_run_takes_a_prompt_in_each_form(trained):
    texts = ["cat", "one two"]
    chats = [[{"role": "user", "content": text}] for text in texts]
    expected = [trained.generate(text) for text in texts]
    assert trained.generate(chats[0]) == expected[0] != trained.generate("cat", max_new_tokens=1)
    for several in (texts, chats, tuple(texts), pandas.DataFrame({"prompt": texts})):
        assert trained.generate(several) == expected
    assert trained.generate([]) == []
    with pytest.raises(orc.InputError, match="3 is no prompt"):
        trained.generate([3])
    with pytest.raises(orc.InputError, match="an entry for each of the 2 prompts"):
        trained.generate(texts, images=["a.png"])


def test_an_opened_model_takes_a_list_with_the_same_options(trained):
    model, texts = orc.open_model(trained), ["cat", "one two"]
    of_base = [model.generate(text, base=True) for text in texts]
    assert model.generate(texts, base=True) == of_base != model.generate(texts) == trained.generate(texts)
    assert model.generate({"prompt": "cat"}) == trained.generate({"prompt": "cat"}) == model.generate("cat")
    with pytest.raises(orc.InputError, match="on_text follows one prompt"):
        model.generate(texts, on_text=print)


def test_a_prompt_a_file_and_the_sdk_give_the_same_answers(trained, tmp_path):
    prompts = ["one two three", "cat", "no sun"]
    (tmp_path / "prompts.txt").write_text("{}\n{}\n\n{}".format(*prompts))
    rows = [
        json.loads(line) for line in say(trained, "--file", tmp_path / "prompts.txt", "--json").splitlines()
    ]
    assert rows == [{"prompt": text, "answer": trained.generate(text)} for text in prompts]
    assert say(trained, "cat") == rows[1]["answer"] + "\n" != say(trained, "cat", "--base")


def test_an_answer_streams_in_pieces_that_add_up_to_it(trained):
    model, pieces = orc.open_model(trained), []
    for base in (False, True):  # the base writes broken characters
        answer = model.generate("cat", max_new_tokens=30, base=base, on_text=pieces.append)
        assert "".join(pieces) == answer and len(pieces) > 1
        pieces.clear()
    samples = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        samples.append(model.generate("cat", temperature=2.0))
    assert samples[2] != samples[1] == samples[0] != model.generate("cat") == trained.generate("cat")


def test_a_chat_remembers_its_turns_until_it_starts_again(trained, prompts_sent):
    rows = list(map(json.loads, say(trained, "--json", typed="cat\n\ndog\n/new\ndog\n").splitlines()))
    texts = [tiny_data.tokenizer().decode(ids) for ids in prompts_sent]
    assert texts[1].startswith(f"{texts[0]}{rows[0]['answer']}<|end|>") and "cat" not in texts[2]


@pytest.mark.slow
def test_the_base_of_a_run_of_all_weights_is_the_model_that_it_began_as(tiny, tmp_path):
    model = orc.open_model(finished_run(tiny(), tmp_path, {"lora": None, "train.lr": 0.02}))
    untuned = orc.open_model(tiny()).generate("cat", max_new_tokens=6)
    assert model.generate("cat", base=True) == untuned != model.generate("cat")


def test_a_bad_prompt_is_named_before_any_answer(trained, tmp_path, prompts_sent):
    assert "context is 256" in say(trained, "cat " * 300, status=2)
    assert "empty" in say(trained, "", status=2)
    (tmp_path / "prompts.csv").write_text("prompt,id\ncat,1\n,2\n")
    assert "prompts.csv line 3" in say(trained, "--file", tmp_path / "prompts.csv", status=2)
    assert not prompts_sent
