"""A completion does not depend on its batch, or on which code loaded the model."""

import pytest
import torch
from transformers import AutoConfig

from tests.support import tiny as tiny_data
from workers.generation.completions import Completer, Prompt
from workers.generation.decoding import plan_batches
from workers.generation.replies import Replies
from workers.model.load import CPU, load_model
from workers.model.saved import load_saved
from workers.sections import Model


def completer_of(folder):
    model = load_model(Model(name=folder), torch.float32).eval()
    return Completer(model, Replies(tiny_data.tokenizer(), [1]), None, CPU, torch.float32, token_budget=8192)


def test_a_prompt_that_fills_the_context_does_not_shorten_its_neighbours_completion(tiny):
    completions = completer_of(tiny("gpt2")).complete([Prompt([9] * 254), Prompt([9] * 3)], 5, 0)
    assert [len(completion.ids) for completion in completions] == [2, 5]


def test_batches_keep_to_the_budget_and_part_what_cannot_go_together(tiny):
    def batches(architecture, budget=100, with_images=()):
        config, prompts = AutoConfig.from_pretrained(tiny(architecture)), [[9] * 4, [9] * 2, [9] * 4]
        return [batch for batch, _ in plan_batches(config, prompts, 6, budget, with_images)]

    assert batches("llama") == [[1, 0, 2]]
    assert batches("llama", budget=29) == [[1, 0], [2]]
    assert batches("llama", with_images={0}) == [[1, 2], [0]]
    assert batches("longrope") == [[1], [0, 2]]  # whose rotary embeddings follow the length


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_a_batch_that_runs_out_of_memory_is_halved(tiny, temperature):
    completer, sizes = completer_of(tiny()), []
    prompts = [Prompt([0, 9 + index], seed=index) for index in range(4)]
    expected = completer.complete(prompts, 3, temperature)

    def allocate_too_much(_, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 1:
            torch.empty(2**58)

    completer.model.get_input_embeddings().register_forward_pre_hook(allocate_too_much)
    assert completer.complete(prompts, 3, temperature) == expected
    assert sizes[:3] == [4, 2, 1]


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@torch.no_grad()
def test_a_quantized_model_gives_the_same_logits_in_inference_as_in_training(tiny, quantization):
    settings = {"trust_remote_code": False, "quantization": quantization}
    training = load_model(Model(name=tiny("gpt2"), quantization=quantization), torch.float32).eval()
    inference, unquantized = (
        load_saved(tiny("gpt2"), tiny_data.tokenizer(), settings | change, CPU)
        for change in ({}, {"quantization": None})
    )
    ids = torch.arange(9, 29)[None]
    assert torch.equal(inference(ids).logits, training(ids).logits)
    assert not torch.equal(inference(ids).logits, unquantized(ids).logits)
