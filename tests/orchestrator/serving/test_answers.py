"""The endpoint gives `generate`'s answers, and each field does what OpenAI documents."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import orchestrator as orc
from tests.support import tiny as tiny_data
from tests.support import tiny_vision
from tests.support.endpoints import ask, client_of, refusal, user
from tests.support.finished import finished_run

PROMPTS = ["cat", "3 one", "dog red"]
LEARNS = {"train.max_steps": 8, "train.lr": 0.02}


@pytest.fixture(scope="module")
def model(trained):
    return orc.open_model(trained)


def test_the_runs_system_prompt_applies_unless_the_request_has_one(served, model):
    assert [ask(served, text).message.content for text in PROMPTS] == [
        model.generate(text) for text in PROMPTS
    ]
    own = [{"role": "system", "content": "red green blue"}, *user("cat")]
    assert ask(served, own).message.content == model.generate(own)
    written = "<s><|system|>\nsun<|end|>\n<|user|>\ncat<|end|>\n<|assistant|>\n"
    count = len(tiny_data.tokenizer().encode(written, add_special_tokens=False))
    assert ask(served, "cat").usage.prompt_tokens == count != ask(served, own).usage.prompt_tokens


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_the_limit_is_the_runs_unless_the_request_has_one(served, model, field):
    assert ask(served, "cat").usage.completion_tokens == 6
    for limit in (2, 9):
        choice = ask(served, "cat", **{field: limit})
        assert (choice.finish_reason, choice.usage.completion_tokens) == ("length", limit)
        assert choice.message.content == model.generate("cat", max_new_tokens=limit)


def test_a_stop_text_ends_the_answer_and_is_left_out(served):
    sampled = {"temperature": 2, "seed": 1, "max_tokens": 12}
    whole = ask(served, "cat", **sampled).message.content
    stop = whole[4:9]
    choice = ask(served, "cat", stop=["never said", stop], **sampled)
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")
    assert choice.usage.completion_tokens < 12
    assert ask(served, "cat", stop=whole[-3:] + "never", **sampled).message.content == whole


def test_sampling_follows_temperature_seed_and_top_p_and_leaves_the_callers_generator_alone(served):
    def answer(**fields):
        return ask(served, "cat", **fields).message.content

    before, greedy = torch.get_rng_state(), answer()
    assert len({greedy, answer(temperature=1, seed=1), answer(temperature=1, seed=-2)}) == 3
    assert answer(temperature=0, seed=1) == answer(temperature=1, top_p=1e-6, seed=1) == greedy
    assert answer(top_p=0.9, seed=1) == answer(top_p=0.9, temperature=1, seed=1) != greedy
    assert torch.equal(torch.get_rng_state(), before)


def test_values_that_ask_for_nothing_are_taken(served, model):
    neutral = {"n": 1, "top_p": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logprobs": False}
    neutral |= {"stop": None, "tools": None, "response_format": {"type": "text"}, "logit_bias": None}
    parts = user([{"type": "text", "text": "cat"}])
    assert ask(served, parts, **neutral).message.content == model.generate("cat")


def test_the_user_goes_into_the_log_and_no_text_does(served, caplog):
    with caplog.at_level("INFO", "orchestrator.serving"):
        ask(served, "cat", user="ada")
    assert "for 'ada'" in caplog.text and "cat" not in " ".join(caplog.messages)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 10}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"generation_config": "{}"}, "generation_config"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"stop": [""]}, "stop[0]"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
            "tools[0].function.strict",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"messages": [{"role": "tool", "content": "cat"}]}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "cat"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "cat", "name": "cat"}]}, "messages[0].name"),
        ({"messages": [{"role": "user", "content": "cat", "images": ["a.png"]}]}, "messages[0].images"),
        ({"messages": [*user("cat"), {"role": "assistant", "content": "dog"}]}, "messages"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "a.png"}}])}, "messages[0].content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_field_is_refused_by_name(served, fields, param):
    error = refusal(served, **fields)
    assert (error.param, error.type) == (param, "invalid_request_error") and param in error.message


def test_a_prompt_that_training_would_refuse_is_refused_with_the_cause(served):
    assert "empty" in refusal(served, messages=user("")).message
    assert "<|end|>" in refusal(served, messages=user("cat<|end|>")).message
    assert "chat/completions" in refusal(served, route="/completions", prompt="cat").message
    for stream in (False, True):
        error = refusal(served, messages=user("cat " * 300), stream=stream)
        assert error.code == "context_length_exceeded" and "context is 256" in error.message


def test_an_answer_ends_with_the_context(served):
    choice = ask(served, "cat " * 230 + "cat", max_tokens=500)
    assert (choice.usage.total_tokens, choice.finish_reason) == (256, "length")


def test_requests_at_once_each_get_their_own_answer(served):
    def answer(seed):
        return ask(served, PROMPTS[seed % 3], temperature=1, seed=seed).message.content

    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(answer, range(6)))
    assert together == list(map(answer, range(6))) and len(set(together)) == 6


def test_the_runs_format_and_template_settings_apply_unless_the_request_has_its_own(tiny, tmp_path):
    (template := tmp_path / "moody.jinja").write_text("{{ mood }}" + tiny_data.TEMPLATE)
    settings = {"model.chat_template": str(template), "model.chat_template_kwargs": {"mood": "red"}}
    settings |= {"data.format": {"prompt": "Answer: {prompt}", "completion": "{completion}"}}
    run = finished_run(tiny(), tmp_path, settings, reads_files=True)

    def count(mood):
        written = f"{mood}<s><|user|>\nAnswer: cat<|end|>\n<|assistant|>\n"
        return len(tiny_data.tokenizer().encode(written, add_special_tokens=False))

    with orc.serve(run, port=0) as server:
        other = ask(server, "cat", extra_body={"chat_template_kwargs": {"mood": "one two three"}})
        own = ask(server, "cat")
    assert own.message.content == run.generate("cat")
    assert own.usage.prompt_tokens == count("red") != count("one two three") == other.usage.prompt_tokens


def test_a_model_without_a_template_continues_one_text(tiny, tmp_path):
    run = finished_run(tiny(), tmp_path, {"model.chat_template": "none"})
    with orc.serve(run, port=0) as server, client_of(server.url) as client:
        whole = client.completions.create(model="job", prompt=["cat"])
        chunks = client.completions.create(model="job", prompt="cat", stream=True)
        assert (
            whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == run.generate("cat")
        )
        assert ask(server, "cat").message.content == whole.choices[0].text != ""
        assert (
            "one text"
            in refusal(server, messages=[{"role": "system", "content": "sun"}, *user("cat")]).message
        )
        assert refusal(server, route="/completions", prompt="cat", echo=True).param == "echo"


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"model.dtype": "bf16"}),
        ("llama", {"model.dtype": "fp16"}),
        ("llama", {"model.quantization": "nf4"}),
        ("llama", {"lora": None, "model.dtype": "bf16"}),
        ("llama", {"lora.variant": "dora", "model.special_tokens": ["<new>"]}),
        *((name, {}) for name in ("gpt2", "gemma2", "mamba", "jamba", "longrope")),
    ],
    ids=str,
)
def test_the_served_model_is_the_one_that_generate_loads(tiny, tmp_path, architecture, settings):
    run = finished_run(tiny(architecture), tmp_path, LEARNS | settings)
    model = orc.open_model(run)
    with orc.serve(run, port=0, engine="transformers") as server:
        answers = [ask(server, text, max_tokens=12).message.content for text in PROMPTS]
    assert answers == [model.generate(text, max_new_tokens=12) for text in PROMPTS]
    assert answers != [model.generate(text, max_new_tokens=12, base=True) for text in PROMPTS]


def test_a_classifier_answers_with_its_label_and_confidence(tiny, tmp_path):
    rows = [
        {"prompt": word, "completion": ("yes", "no", "no sun")[i % 3]}
        for i, word in enumerate(tiny_data.WORDS)
    ]
    settings = LEARNS | {"task": "classify"}
    run = finished_run(tiny(), tmp_path, settings, rows, rows, reads_files=True)
    model = orc.open_model(run)
    with orc.serve(run, port=0) as server:
        for text in PROMPTS:
            choice, (found,) = ask(server, text, temperature=0, max_tokens=50), model.classify([text])
            assert (choice.message.content, choice.confidence) == (found.label, found.confidence)
            assert choice.probabilities == found.probabilities and 1 / 3 < choice.confidence < 1
        for fields in ({"temperature": 0.7}, {"max_tokens": 1}, {"stop": "sun"}, {"tool_choice": "required"}):
            assert refusal(server, **fields).param in fields
        assert "context" in refusal(server, messages=user("cat " * 300)).message
    with pytest.raises(orc.InputError, match="classifier is not served on vLLM"):
        orc.serve(run, port=0, engine="vllm")


@pytest.mark.acceptance
@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_an_image_is_taken_as_data_and_never_from_a_path(seeing, served, tmp_path, family):
    rows = tiny_vision.coloured(8)
    run = finished_run(seeing(family), tmp_path, LEARNS | {"vision": {}}, rows, rows)
    tiny_vision.noise(0).save(content := io.BytesIO(), "PNG")
    (file := tmp_path / "noise.png").write_bytes(content.getvalue())

    def showing(url):
        return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "cat"}])

    inline = showing(f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}")
    with orc.serve(run, port=0) as server:
        choice = ask(server, inline)
        assert choice.message.content == orc.open_model(run).generate("cat", images=[file])
        assert choice.usage.prompt_tokens > ask(server, "cat").usage.prompt_tokens
        for url in (str(file), file.as_uri(), f"{server.url}/noise.png"):
            assert "never opened" in refusal(server, messages=showing(url)).message
        assert "image" in refusal(server, messages=showing("data:image/png;base64,AAAA")).message
    assert "text alone" in refusal(served, messages=inline).message
