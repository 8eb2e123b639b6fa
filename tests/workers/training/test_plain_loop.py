"""Losses and gradients equal a plain transformers + PEFT loop's, whatever the architecture."""

import pytest

from tests.support import local, plain
from tests.support.local import EVAL_ROWS, Listener, make_job
from tests.support.yardstick import BATCHES, assert_equals_plain_loop
from workers.contract.protocol import Baseline
from workers.errors import InputError
from workers.model import logprobs
from workers.runtime.worker import Worker

PACKINGS = dict.fromkeys(["llama", "qwen3", "gpt2", "gemma2", "gemma3", "granite", "qwen3_moe"], "tree.")
PACKINGS |= dict.fromkeys(
    ["mamba", "recurrent_gemma"], "padded, since examples in a pack would affect each other"
)
PACKINGS |= {"longrope": "padded, since this model encodes positions by the longest", "phi3": "tree."}
PACKINGS |= {"llama4_scaled": "tree.", "gpt_oss": "tree.", "xglm": "flat, since this model does not use"}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", PACKINGS)
def test_training_equals_the_plain_loop(tiny, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 320 * 16)  # several chunks, as with a real vocabulary
    job, listener = make_job(tiny(architecture), tmp_path), Listener()
    assert_equals_plain_loop(job, local.train(job, Worker(job, listener)))
    (note,) = listener.notes
    assert note.startswith(f"Packing: {PACKINGS[architecture]}")
    assert ("not chunked" in note) == (architecture == "recurrent_gemma")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba", "longrope", "recurrent_gemma"])
def test_the_probe_is_as_sharp_in_half_precision(tiny, tmp_path, architecture):
    listener = Listener()
    Worker(make_job(tiny(architecture), tmp_path, {"model.dtype": "bf16"}, held_out=[]), listener).do(
        Baseline()
    )
    assert listener.notes[0].startswith(f"Packing: {PACKINGS[architecture]}")
    assert ("not chunked" in listener.notes[0]) == (architecture == "recurrent_gemma")


def test_training_all_weights_equals_the_plain_loop(tiny, tmp_path):
    job = make_job(tiny("tied"), tmp_path, {"lora": None})
    assert_equals_plain_loop(job, local.train(job))


@pytest.mark.slow
def test_the_plain_loop_tells_a_mean_of_means_from_a_mean_over_tokens(tiny, tmp_path):
    loss = local.train(make_job(tiny(), tmp_path))[0]["loss"]
    assert loss == pytest.approx(plain.saved_loss(tiny(), BATCHES[0]), rel=1e-5)
    mean_of_means = sum(plain.saved_loss(tiny(), [row]) for row in BATCHES[0]) / 4
    assert loss != pytest.approx(mean_of_means, rel=1e-3)


def test_the_base_is_scored_as_total_nll_over_total_tokens(tiny, tmp_path):
    loss = Worker(make_job(tiny(), tmp_path), Listener()).do(Baseline()).scores["eval_loss"]
    assert loss == pytest.approx(plain.saved_loss(tiny(), EVAL_ROWS), rel=1e-5)
    assert loss != pytest.approx(plain.saved_loss(tiny(), EVAL_ROWS[:6]), rel=1e-4)


@pytest.mark.parametrize("packing", ["tree", "flat"])
def test_packing_is_refused_where_it_is_asked_for_and_would_leak(tiny, tmp_path, packing):
    with pytest.raises(InputError, match=r"compute\.packing: .* affect each other"):
        local.train(make_job(tiny("mamba"), tmp_path, {"compute.packing": packing}))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_bases_own_dropout_is_on_only_when_asked_for(tiny, tmp_path, architecture):
    off, on = (
        local.train(make_job(tiny(architecture), tmp_path / str(flag), {"model.dropout": flag}))[0]["loss"]
        for flag in (False, True)
    )
    assert off != pytest.approx(on, rel=1e-4)
