"""Long chats and huge rows get the usual tokens, for work that grows no faster than they do."""

import json
import random
from importlib import resources

import pytest

from tests.support import tiny
from tests.support.previews import THINKING, chat
from tests.support.turn_by_turn import listed, turn_by_turn
from workers.data.formats.conversations import Conversation
from workers.data.readers import Record
from workers.data.sources import Source
from workers.data.tokenize import encode
from workers.data.tokenize.encode import Dropped, Encoder
from workers.data.tokenize.render import Renderer
from workers.sections import Columns, Data
from workers.tasks import TASKS

CHATML = resources.files("workers.model").joinpath("templates/chatml.jinja").read_text()


def before_content(text):
    return tiny.TEMPLATE.replace("{{ m.content }}", text + "{{ m.content }}")


TEMPLATES = {
    "plain": tiny.TEMPLATE,
    "tools": CHATML.replace("<|im_end|>", "<|end|>"),
    "marks the last reply": THINKING,
    "numbers its turns": before_content("{{ loop.index }}"),
    "marks old turns": before_content("{{ '~' if loop.revindex > 20 }}"),
    "marks a late last reply": before_content(
        "{{ '!' if loop.last and loop.index > 14 and loop.index is even }}"
    ),
    "hides an old word": tiny.TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('sun')[-1]"
    ),
    "a token spans the join": tiny.TEMPLATE.replace("|>\n{{", "|> {{").replace(
        "assistant|>\n", "assistant|> "
    ),
    "no stop token": tiny.TEMPLATE.replace("<|end|>", ""),
    "forces an opening": tiny.TEMPLATE.replace("<|assistant|>\n", "<|assistant|>\n<think>"),
}


def random_chat(seed, turns, with_calls=False):
    rng = random.Random(seed)

    def say(role):
        words = rng.choices(tiny.WORDS, [20] * 10 + [1], k=rng.randint(1, 4))
        return {"role": role, "content": rng.choice([""] * 9 + ["\n", " "]) + " ".join(words)}

    messages = [say("system")] if seed % 2 else []
    for _ in range(turns):
        messages.append(say("user"))
        while with_calls and rng.random() < 0.3:
            call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append(say("tool") | {"tool_call_id": "call00001", "name": "f"})
        messages.append(say("assistant"))
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    trained = [index for index in replies[:-1] if seed % 3 or rng.random() < 0.7]
    return Conversation(messages, [*trained, replies[-1]])


def count_work(tokenizer):
    """Totals the characters that are rendered, and those that are tokenized."""
    work, apply, tokenize = {"rendered": 0, "tokenized": 0}, tokenizer.apply_chat_template, tokenizer.encode

    def counted_apply(*arguments, **options):
        work["rendered"] += len(text := apply(*arguments, **options))
        return text

    def counted_tokenize(text, **options):
        work["tokenized"] += len(text)
        return tokenize(text, **options)

    tokenizer.apply_chat_template, tokenizer.encode = counted_apply, counted_tokenize
    return work


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_chat_has_the_tokens_and_weights_of_its_replies_rendered_one_by_one(name):
    tokenizer = tiny.tokenizer(TEMPLATES[name])
    for seed, turns in enumerate([19, 2, 6, 9]):
        long_chat = random_chat(seed, turns, with_calls=name == "tools")
        assert listed(Renderer(tokenizer, "assistant").render(long_chat)) == turn_by_turn(
            tokenizer, long_chat
        )


@pytest.mark.parametrize("name", ["plain", "tools"])
def test_ten_times_the_turns_are_at_most_fifteen_times_the_work(name):
    def work_of(render, turns):
        tokenizer = tiny.tokenizer(TEMPLATES[name])
        messages = chat(*["red cat", "blue dog"] * turns)["messages"]
        work = count_work(tokenizer)
        render(tokenizer, Conversation(messages, list(range(1, 2 * turns, 2))))
        return work

    def render(tokenizer, content):
        return Renderer(tokenizer, "assistant").render(content)

    short, long = work_of(render, 10), work_of(render, 100)
    assert all(long[kind] <= 15 * short[kind] for kind in short)
    assert work_of(turn_by_turn, 40)["rendered"] > long["rendered"]


WORDS = " ".join(random.Random(0).choices(tiny.WORDS, k=15_000))
PAIR = Columns(prompt="p", chosen="a", rejected="b")
EXCHANGE, CHAT = Columns(prompt="p", completion="a"), Columns(messages="messages")
HUGE = {
    "text": ("sft", Columns(text="a"), {"a": WORDS}),
    "reply": ("sft", EXCHANGE, {"p": "cat", "a": WORDS}),
    "prompt": ("sft", EXCHANGE, {"p": WORDS, "a": "no"}),
    "one word": ("sft", EXCHANGE, {"p": "cat", "a": "z" * 60_000}),
    "a middle turn": ("sft", CHAT, chat("cat", "dog", "one", WORDS, "two", "no")),
    "many turns": ("sft", CHAT, chat(*[WORDS[:150]] * 400)),
    "a pair's prompt": ("dpo", PAIR, {"p": WORDS, "a": "yes", "b": "no"}),
    "a pair's side": ("dpo", PAIR, {"p": "cat", "a": "yes", "b": WORDS}),
    "a prompt to sample from": ("grpo", EXCHANGE, {"p": WORDS, "a": "no"}),
}


@pytest.mark.parametrize("overlong", ["drop", "truncate"])
@pytest.mark.parametrize("name", HUGE)
def test_a_huge_row_ends_as_it_would_if_it_were_tokenized_whole(name, overlong, monkeypatch):
    task, columns, row = HUGE[name]

    def encoded(huge):
        monkeypatch.setattr(encode, "_HUGE", huge)
        work = count_work(tokenizer := tiny.tokenizer())
        data = Data(train="rows", max_length=200, overlong=overlong)
        encoder = Encoder(tokenizer, data, None, TASKS[task].dataset_type)
        return encoder.encode(Source("rows", columns, (), False), Record("line 1", json.dumps(row))), work

    (found, work), (whole, whole_work) = encoded(50_000), encoded(10**9)
    assert work["tokenized"] < 30_000 < whole_work["tokenized"]
    assert type(found) is type(whole) and found.length == pytest.approx(whole.length, rel=0.2)
    if isinstance(found, Dropped):
        assert found.reason == "overlong" and "about" in found.detail and "about" not in whole.detail
    else:
        assert (found.truncated, found.is_answerable) == (whole.truncated, whole.is_answerable)
        kept, expected = ([part[:2] for part in listed(row.example.sequences)] for row in (found, whole))
        assert kept == expected
