"""A model that cannot be packed trains in right-padded batches, which change the cost and not the result."""

import pytest
import torch

from tests.support import local, tasks
from tests.support import tiny as tiny_data
from tests.support.local import Listener, calls_to, make_job
from tests.support.scarce import room_for
from tests.support.yardstick import assert_equals_plain_loop
from workers.data.example import Example, TokenSequence
from workers.data.packing.padding import Padding, padded_batches, padded_tokens
from workers.errors import InputError
from workers.runtime.worker import Worker

PADDED = {"compute.packing": "padded"}


def sized(*lengths):
    """An example for each length, or for each tuple of lengths."""
    shapes = [length if isinstance(length, tuple) else (length,) for length in lengths]
    return [Example(tuple(TokenSequence.of([7] * n, [1.0] * n) for n in shape)) for shape in shapes]


def lengths_in(batches):
    return sorted([len(example) for example in batch] for batch in batches)


def is_embedding(module):
    return isinstance(module, torch.nn.Embedding)


def test_batches_hold_examples_of_similar_length():
    batches = padded_batches(sized(50, 5, 48, 6, 300, 4, 49), 200, 200, Padding())
    assert lengths_in(batches) == [[4, 5, 6], [48, 49, 50], [300]]
    assert list(map(padded_tokens, batches)) == [300, 150, 18]


def test_padding_counts_against_the_budget():
    assert lengths_in(padded_batches(sized(30, 32, 34), 101, 999, Padding())) != [[30, 32, 34]]
    assert lengths_in(padded_batches(sized(30, 32, 34), 102, 999, Padding())) == [[30, 32, 34]]


def test_the_padding_that_a_scan_adds_counts_against_the_memory():
    assert list(map(len, padded_batches(sized(*[10] * 8), 100, 256, Padding(chunk=64)))) == [4, 4]
    assert list(map(len, padded_batches(sized(*[10] * 8), 100, 256, Padding()))) == [8]


def test_chosen_and_rejected_replies_are_each_padded_to_their_own_longest():
    (batch,) = padded_batches(sized((20, 5), (18, 6)), 100, 100, Padding())
    assert padded_tokens(batch) == 2 * (20 + 6)


def test_no_batch_crosses_the_length_at_which_a_model_switches():
    examples = sized(22, 23, 24, 25, 26, 26)
    assert lengths_in(padded_batches(examples, 999, 999, Padding(24, True))) == [[22, 23, 24], [25, 26, 26]]
    assert lengths_in(padded_batches(examples, 999, 999, Padding(24))) == [[22, 23, 24], [25], [26, 26]]
    assert len(padded_batches(sized((24, 25), (25, 24)), 999, 999, Padding(24, True))) == 2


@pytest.mark.slow
def test_a_model_that_cannot_be_packed_gets_several_examples_a_call(tiny, tmp_path):
    shapes, _ = calls_to(is_embedding, make_job(tiny("mamba"), tmp_path, held_out=[]))
    assert sum(rows for rows, _ in shapes) == 14 and len(shapes) <= 6


def probed(model, folder, **settings):
    job, listener = make_job(model, folder, settings), Listener()
    return Worker(job, listener).job.load(job.spec).config, listener.notes[0]


def test_the_probe_finds_where_rotary_embeddings_switch(tiny, tmp_path):
    config, note = probed(tiny("longrope"), tmp_path)
    assert (config.packing, config.padding) == ("padded", Padding(24, switches_once=True))
    assert note.endswith("Sequences of more than 24 tokens are batched apart.")


@pytest.mark.slow
def test_padding_across_that_switch_would_change_the_loss(tiny, tmp_path, monkeypatch):
    safe = local.train(make_job(tiny("longrope"), tmp_path / "safe"))[0]["loss"]
    monkeypatch.setattr(Padding, "group", lambda self, length: 0)
    monkeypatch.setattr("workers.data.packing.padding._CALL_COST", 1)
    assert local.train(make_job(tiny("longrope"), tmp_path / "across"))[0]["loss"] != pytest.approx(
        safe, 1e-5
    )


def test_rotary_embeddings_that_follow_every_length_pad_only_short_sequences(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    model = tiny_data.save_model("llama", tmp_path / "m", max_position_embeddings=30, rope_parameters=rope)
    config, note = probed(model, tmp_path)
    assert (config.packing, config.padding) == ("padded", Padding(30))
    assert note.endswith("Sequences of more than 30 tokens are not padded.")


def with_embeddings(change):
    """Makes every model's embeddings `change(embeddings)`, of (rows, width, hidden size)."""
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: change(output) if is_embedding(module) else None
    )


@pytest.mark.slow
def test_a_switch_on_the_width_of_the_batch_is_found_too(tiny, tmp_path):
    with with_embeddings(lambda states: -states if states.shape[1] > 26 else states):
        job = make_job(tiny(), tmp_path, PADDED)
        assert_equals_plain_loop(job, local.train(job))
        assert probed(tiny(), tmp_path / "probed", **PADDED)[0].padding == Padding(26, switches_once=True)


def test_a_model_whose_rows_affect_each_other_goes_one_by_one(tiny, tmp_path):
    with with_embeddings(lambda states: states + 3 * states.flip(0)):
        config, note = probed(tiny("mamba"), tmp_path)
        with pytest.raises(InputError, match="padded is not safe, since padding or the other examples"):
            probed(tiny("mamba"), tmp_path / "asked", **PADDED)
    assert config.packing == "none" and "would change this model's results" in note


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "objective"),
    [
        ("longrope", "dpo"),
        ("mamba", "grpo with kl"),
        pytest.param("mamba", "dpo", marks=pytest.mark.acceptance),
        pytest.param("longrope", "grpo with kl", marks=pytest.mark.acceptance),
        pytest.param("mamba", "hybrid", marks=pytest.mark.acceptance),
    ],
)
def test_objectives_train_as_they_do_one_example_at_a_time(tiny, tmp_path, architecture, objective):
    padded, alone = (
        tasks.make_job(objective, tiny(architecture), tmp_path / packing, {"compute.packing": packing})
        for packing in ("padded", "none")
    )
    tasks.assert_same_training(local.train(padded), local.train(alone))
    local.assert_close_tensors(local.first_moments(padded), local.first_moments(alone))


@pytest.mark.slow
def test_running_out_of_memory_gives_smaller_padded_batches(tiny, tmp_path):
    job, listener = make_job(tiny(), tmp_path, PADDED), Listener()
    worker = Worker(job, listener)
    with room_for(job.longest, "training"):
        history = local.train(job, worker)
    assert listener.notes[1].startswith("Out of memory. Going on with micro-batches of at most")
    assert_equals_plain_loop(job, history)
