"""A label's score is the model's own probability of it, through its stop token."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny as tiny_data
from tests.support.classifier import LABELS
from tests.support.served import TEMPLATE as WRAPPING
from workers.data.formats.conversations import Conversation
from workers.data.tokenize.render import Renderer
from workers.errors import InputError
from workers.generation.completions import Prompt
from workers.generation.labels import LabelScorer
from workers.generation.replies import probe_replies
from workers.step.local import scoring_runner

TEXTS = ["red", "green cat " * 9, "one two"]


def as_trained(tokenizer, text, label):
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": label}]
    return Renderer(tokenizer, "last").render(Conversation(messages, [1]))[-1]


def scoring(folder, template=tiny_data.TEMPLATE, context=None):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny_data.tokenizer(template)
    sequences = [as_trained(tokenizer, text, "no") for text in TEXTS]
    prompts = [Prompt(sequence.ids[: sequence.reply_start].tolist()) for sequence in sequences]
    scorer = LabelScorer(LABELS, probe_replies(tokenizer, [1, 5]), context)
    return scorer, scoring_runner(model.requires_grad_(False), torch.device("cpu"), torch.float32), prompts


@pytest.mark.parametrize(
    ("family", "template", "packing"),
    [
        ("llama", tiny_data.TEMPLATE, "tree"),
        ("llama", WRAPPING, "tree"),
        ("gpt2", None, "tree"),
        ("xglm", tiny_data.TEMPLATE, "flat"),
    ],
    ids=["chat", "wrapped", "no template", "no tree"],
)
def test_each_label_gets_the_likelihood_of_the_row_that_would_train_it(tiny, family, template, packing):
    scorer, runner, prompts = scoring(tiny(family), template)
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(tiny(family)), tiny_data.tokenizer(template)

    def alone(text, label):
        sequence = as_trained(tokenizer, text, label)
        ids = torch.tensor(sequence.ids).long()
        logprobs = plain(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return logprobs[sequence.reply_start - 1 :].sum().item()

    expected = torch.tensor([[alone(text, label) for label in LABELS] for text in TEXTS]).double()
    assert runner.config.packing == packing
    np.testing.assert_allclose(scorer.logprobs(runner, prompts), expected, rtol=1e-5)
    for found, shares in zip(scorer.predict(runner, prompts), expected.softmax(1), strict=True):
        assert found.label == LABELS[shares.argmax()] and found.confidence == pytest.approx(
            shares.max().item(), 1e-4
        )
        assert list(found.probabilities.values()) == pytest.approx(shares.tolist(), 1e-4)


def test_a_prompt_and_what_labels_share_are_computed_once(tiny):
    scorer, runner, prompts = scoring(tiny())
    tokenizer, computed = tiny_data.tokenizer(), []
    rows = [as_trained(tokenizer, TEXTS[1], label).ids[:-1].tolist() for label in LABELS]
    embeddings = runner.engine.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel())):
        scorer.predict(runner, prompts[1:2])
    prefixes = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    assert computed == [len(prefixes)] and len(prefixes) < sum(map(len, rows)) / 3


def test_a_label_beyond_the_context_is_not_scored_by_its_start(tiny):
    context = len(as_trained(tiny_data.tokenizer(), TEXTS[1], "yes yes"))
    scorer, runner, prompts = scoring(tiny(), context=context)
    assert np.isfinite(scorer.logprobs(runner, prompts[:2])).tolist() == [[True] * 4, [True] * 3 + [False]]
    scorer.check(prompts[0])
    with pytest.raises(InputError, match="longest label"):
        scorer.check(prompts[1])
