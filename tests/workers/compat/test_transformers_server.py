"""Fails when transformers changes the parts of its server that `serve` runs."""

import asyncio
import queue
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from workers.compat.transformers_server import CancelOnDisconnect, Runner


@pytest.fixture
def runner(tiny):
    made = Runner(AutoModelForCausalLM.from_pretrained(tiny()))
    yield made
    made.close()


def results_of(start, *arguments):
    messages, tokens = queue.Queue(), []
    start(*arguments, lambda *message: messages.put(message))
    while not (message := messages.get(timeout=60))[1]:
        tokens += message[0]
    return tokens, message[2]


def test_the_runner_streams_the_tokens_of_the_models_generate(runner):
    inputs, options = {"input_ids": torch.tensor([[7, 8, 9]])}, {"max_new_tokens": 5, "min_new_tokens": 5}
    expected = runner.model.generate(**inputs, **options)[0, 3:].tolist()
    assert results_of(runner.start_generating, inputs, options) == (expected, None)


def test_the_runner_hands_back_results_and_errors_and_skips_what_was_forgotten(runner):
    gate, called = threading.Event(), []
    runner.start_calling(gate.wait, lambda *_: None)
    runner.forget(runner.start_calling(lambda: called.append("forgotten"), lambda *_: None))
    runner.start_calling(lambda: called.append("kept"), lambda *_: None)
    gate.set()
    assert results_of(runner.start_calling, lambda: 7) == ([], 7) and called == ["kept"]
    assert isinstance(results_of(runner.start_calling, lambda: 1 / 0)[1], Exception)


def test_a_disconnect_cancels_the_handler():
    steps = []

    async def handler(scope, receive, send):
        steps.append("began")
        await asyncio.sleep(30)
        steps.append("ended")

    async def receive():
        return {"type": "http.disconnect"}

    asyncio.run(CancelOnDisconnect(handler)({"type": "http"}, receive, None))
    assert steps == ["began"]
