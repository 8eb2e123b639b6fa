"""Rows for `preview`, and what it shows of them."""

from tests.support.tiny import TEMPLATE

THINKING = TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def answers(examples):
    return [
        span.removesuffix("<|end|>")
        for example in examples
        for sequence in example
        for span in sequence["trained"]
    ]


def texts(examples):
    return [sequence["text"] for example in examples for sequence in example]


def refusal(done):
    """The one line that a command ended with."""
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1), (done.stderr, done.exception)
    return done.stderr
