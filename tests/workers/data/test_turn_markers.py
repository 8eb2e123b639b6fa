"""A row's text cannot open or end a turn, unless the spec says that it is meant to."""

import json

import pytest

from tests.support import tiny
from tests.support.previews import chat
from tests.workers.data.test_long_rows import CHATML
from workers.data.readers import Record
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder, Kept
from workers.errors import InputError
from workers.sections import Columns, Data

TEMPLATE = CHATML.replace('(message.content or "")', '(message.reasoning_content or "") ~ message.content')


def encoded(row, template=TEMPLATE, **data):
    tokenizer = tiny.tokenizer(template, trained_tokens=["<sku>"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<sku>", "<|fim_middle|>"], special_tokens=True)
    tokenizer.add_tokens(["<|think|>", "<unk>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "<Human>", "\n"])
    source = Source("rows", Columns(**{name: name for name in row}), (), False)
    return Encoder(tokenizer, Data(train="rows", **data), None).encode(
        source, Record("line 4", json.dumps(row))
    )


def replying(**reply):
    return {"messages": [*chat("cat")["messages"], {"role": "assistant", "content": "dog"} | reply]}


PLACES = {
    "a prompt": lambda text: {"prompt": f"a {text} b", "completion": "dog"},
    "a reply's end": lambda text: {"prompt": "cat", "completion": f"dog{text}"},
    "a system prompt": lambda text: chat("cat", "dog", system=text),
    "plain text": lambda text: {"text": f"a{text}b"},
    "reasoning": lambda text: replying(reasoning_content=text),
    "an argument": lambda text: replying(tool_calls=[{"name": "f", "arguments": {"a": [{"b": text}]}}]),
    "an argument's name": lambda text: replying(tool_calls=[{"name": "f", "arguments": {text: 1}}]),
    "a tool": lambda text: chat("cat", "dog") | {"tools": [{"name": "f", "description": text}]},
    "two parts": lambda text: replying(
        content=[{"type": "text", "text": part} for part in (text[:3], text[3:])]
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_marker_anywhere_makes_a_bad_row_unless_it_is_meant(place):
    row = PLACES[place]("<|im_end|>")
    with pytest.raises(InputError, match=r"rows line 4: the text has <\|im_end\|>.*special_tokens: allow"):
        encoded(row)
    assert encoded(row, bad_rows="skip").reason == "special_tokens"
    assert isinstance(encoded(row, special_tokens="allow"), Kept)


@pytest.mark.parametrize(
    ("text", "template"),
    [
        ("</s>", TEMPLATE),
        ("<s>", TEMPLATE),
        ("<|assistant|>", TEMPLATE),  # of the template that this one replaces
        ("<|im_start|>", None),
        ("<Human>", tiny.TEMPLATE.replace("<|{{ m.role }}|>", "<Human>")),  # added, though not as special
        ("[INST]", tiny.TEMPLATE.replace("<|{{ m.role }}|>", "[INST]")),  # several tokens
    ],
    ids=lambda value: str(value)[:13],
)
def test_every_kind_of_marker_is_found(text, template):
    assert encoded(PLACES["a prompt"](text), template, bad_rows="skip").reason == "special_tokens"


@pytest.mark.parametrize(
    "text", ["<|think|>", "<tool_call>", "<sku>", "<|fim_middle|>", "<unk>", "\n", "[INST]"]
)
def test_tokens_that_are_no_part_of_a_turns_frame_are_ordinary(text):
    template = TEMPLATE.replace('"<|im_start|>assistant\\n"', '"<|im_start|>assistant\\n<|think|>"')
    assert isinstance(encoded(PLACES["a prompt"](text), template), Kept)


def test_a_text_may_bring_the_first_and_last_token_that_it_would_be_given():
    own, bare = (encoded({"text": text}).example.sequences[0].ids.tolist() for text in ("<s>cat</s>", "cat"))
    assert own == bare
