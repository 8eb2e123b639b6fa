"""Where a completion stops, which of its text is shown, and which of that the metrics judge."""

import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

import orchestrator as orc
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.tasks import GRPO
from workers.contract.protocol import GenerateSamples
from workers.data.shards import SplitReader
from workers.generation import decoding
from workers.generation.completions import Completion
from workers.generation.generator import Generator
from workers.runtime.worker import Worker

_TURNS = "{% for m in messages %}<|{{ m.role }}|>"
_TURNS += "{% if m.role == 'assistant' %}REPLY{% else %}{{ m.content }}{% endif %}"
_END = "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>OPENING{% endif %}"
# The prompt opens a thought; or the model does, and its answer has tags of its own.
OPENED = (_TURNS + _END).replace("REPLY", "[muse]{{ m.reasoning_content }}[/muse]{{ m.content }}")
OPENED = OPENED.replace("OPENING", "[muse]")
TAGGED = (
    "{% if m.reasoning_content %}[plan]{{ m.reasoning_content }}[/plan]{% endif %}[say]{{ m.content }}[/say]"
)
TAGGED = (_TURNS + _END).replace("REPLY", TAGGED).replace("OPENING", "")
ONE_RANK = SimpleNamespace(is_main=True, broadcast=lambda value: value)


@pytest.mark.parametrize(
    ("template", "row", "written", "text", "is_right"),
    [
        (OPENED, {"content": "4"}, "[/muse]4<|end|>", "4", True),
        (OPENED, {"content": "4", "reasoning_content": "3"}, "5 [/muse]4<|end|>", "5 [/muse]4", True),
        (OPENED, {"content": "4", "reasoning_content": "3"}, "it is 4", "it is 4", False),
        (OPENED, {"content": "4"}, "[/muse]4", "4", True),
        (TAGGED, {"content": "4"}, "[say]4[/say]<|end|>", "4", True),
        (TAGGED, {"content": "4"}, "[plan]5[/plan][say]4[/say]<|end|>", "[plan]5[/plan][say]4", True),
        (TAGGED, {"content": "4"}, "[plan]4[/plan][say]no[/say]<|end|>", "[plan]4[/plan][say]no", False),
        (
            tiny_data.TEMPLATE,
            {"content": "<think>3</think>4"},
            "<think>5</think>4</s>",
            "<think>5</think>4",
            True,
        ),
        (tiny_data.TEMPLATE, {"content": "4"}, "<think>4", "<think>4", False),
        (tiny_data.TEMPLATE, {"content": "4"}, "4", "4", True),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_metrics_judge_what_follows_the_reasoning(tiny, tmp_path, template, row, written, text, is_right):
    (tmp_path / "chat.jinja").write_text(template)
    whole = {"name": "whole", "pattern": "^" + "".join(f"\\x{ord(letter):02x}" for letter in text) + "$"}
    settings = {"model.chat_template": str(tmp_path / "chat.jinja")}
    settings |= {"eval.metrics": ["exact_match", "numeric_match", "valid_json", whole]}
    rows = [{"prompt": "2 + 2", "completion": [{"role": "assistant"} | row]}]
    job = local.make_job(tiny(), tmp_path, settings, rows, rows)
    generator, (example,) = Generator(job.spec), SplitReader(job.eval).take([0])
    ids, (sequence,) = generator.tokenizer.encode(written, add_special_tokens=False), example.sequences
    completion = Completion(
        sequence.ids[: sequence.reply_start].tolist(), (), ids, generator.replies.text(ids)
    )
    assert completion.text == text
    scores = generator.score(ONE_RANK, [example], [completion])
    assert scores == {name: [is_right] for name in ("exact_match", "numeric_match", "valid_json")} | {
        "whole": [1]
    }
    if is_right and template != tiny_data.TEMPLATE:
        assert generator.replies.as_history(text) == "4"


def test_generation_stops_at_each_eos_token_of_the_model_as_transformers_does(tiny, tmp_path, monkeypatch):
    base, tokenizer = shutil.copytree(tiny(), tmp_path / "base"), tiny_data.tokenizer()
    chat = [{"role": "user", "content": "cat"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def plain():
        model = AutoModelForCausalLM.from_pretrained(base)
        return model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :].tolist()

    unstopped = plain()
    stops = [1, 5, unstopped[2], *range(200, 300)]  # so many that a sample meets one too
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    expected = tokenizer.decode(plain()[:-1])
    assert len(plain()) <= 3 < len(unstopped)
    assert orc.open_model(base).generate("cat", max_new_tokens=6) == expected

    outputs, generate = [], decoding.generate
    monkeypatch.setattr(
        decoding, "generate", lambda *a, **k: outputs.append(generate(*a, **k)) or outputs[-1]
    )
    rows = [{"prompt": "cat", "completion": "no", "letter": "e"}]
    job = local.make_job(str(base), tmp_path, GRPO | {"train.max_steps": 1}, rows, rows)
    worker = Worker(job, local.Listener())
    assert worker.do(GenerateSamples({}, None)).samples[0]["answer"] == expected
    local.train(job, worker)
    rollouts = outputs[1]
    assert any(ids[-1] in stops[2:] for ids in rollouts) and not any(
        {*ids[:-1]} & {*stops} for ids in rollouts
    )
