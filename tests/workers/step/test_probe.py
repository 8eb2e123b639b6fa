"""In half precision, the probe rejects a slightly wrong route, and accepts one that only rounds apart."""

from functools import partial

import pytest
import torch
from transformers import AttentionInterface

from tests.support import flash_attention, local
from tests.support import tiny as tiny_data
from tests.support.families import FAMILIES
from tests.support.flash_attention import flash_attention_on_cpu
from tests.support.local import Listener, make_job
from tests.support.yardstick import assert_equals_plain_loop
from workers.data.packing.padding import Padding
from workers.errors import InputError
from workers.model.precision import NotFinite
from workers.model.tree import blocks
from workers.model.tree.tree_pass import current_pass
from workers.runtime.in_process import in_process_runner
from workers.runtime.worker import Worker
from workers.step.agreement import OwnPass
from workers.step.probe import choose_forward_config

WRONG = "does not give this model's own results"


def engine_of(folder, scratch, dtype="bf16", **settings):
    settings |= {"model.dtype": dtype, "compute.packing": "none"}
    return in_process_runner(make_job(folder, scratch, settings, held_out=[]).spec, 20, None).engine


@pytest.fixture(scope="module")
def llama(tiny, tmp_path_factory):
    return engine_of(tiny(), tmp_path_factory.mktemp("llama"))


def choose(engine, longest=40):
    return choose_forward_config(engine, "auto", longest)


def first_mlp(engine):
    return next(module for name, module in engine.model.named_modules() if name.endswith("mlp"))


def kernels(change, backward_only=False):
    """Stand-in kernels whose options `change` alters."""

    def altered(kernel):
        return lambda *arguments, **options: kernel(*arguments, **options | change(options))

    forward = flash_attention.forward if backward_only else altered(flash_attention.forward)
    return flash_attention_on_cpu(forward, altered(flash_attention.backward))


def scale_off(options):
    return {"scale": 1.1 * options["scale"]}


def test_a_run_takes_the_variable_length_kernel_says_so_and_equals_the_plain_loop(tiny, tmp_path):
    job, listener = make_job(tiny("gemma3_text"), tmp_path), Listener()
    with flash_attention_on_cpu() as calls:
        worker = Worker(job, listener)
        worker.job.load(job.spec)
        calls.clear()
        history = local.train(job, worker)
    assert calls and "Attention is one variable-length call a layer." in listener.notes[0]
    assert_equals_plain_loop(job, history)


def test_a_sound_model_is_accepted_and_no_random_state_is_used(tiny, tmp_path):
    engine = engine_of(tiny(), tmp_path, **{"lora.dropout": 0.5})
    state = torch.get_rng_state()
    with flash_attention_on_cpu():
        config, _ = choose(engine)
    assert (config.packing, config.varlen) == ("tree", True) and torch.equal(torch.get_rng_state(), state)
    assert not choose(engine)[0].varlen


@pytest.mark.acceptance
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_accepted_in_half_precision(tiny, tmp_path, family, dtype):
    engine = engine_of(tiny(family), tmp_path, dtype)
    with flash_attention_on_cpu():
        config, reason = choose(engine)
        with engine.model.get_input_embeddings().register_forward_hook(rounds_by_neighbours):
            assert choose(engine) == (config, reason)
    assert (config.packing, config.varlen) == ("tree", family != "gpt_oss"), reason + config.attention_note


@pytest.mark.parametrize("factor", [0.9, 1.1])
@pytest.mark.parametrize(
    ("family", "name"), [("gpt2", "workers_prefix_tree"), ("gpt_oss", "workers_prefix_tree_explicit")]
)
def test_a_softmax_scale_that_is_a_tenth_off_is_rejected(tiny, tmp_path, family, name, factor):
    def wrong(module, query, key, value, mask, scaling, **options):
        return sound(
            module, query, key, value, mask, scaling=scaling * (factor if current_pass() else 1), **options
        )

    engine, sound = engine_of(tiny(family), tmp_path), AttentionInterface()[name]
    AttentionInterface.register(name, wrong)
    try:
        assert choose(engine)[0].packing == "padded"
        with pytest.raises(InputError, match=f"attention under a mask {WRONG}"):
            choose_forward_config(engine, "tree", 40)
    finally:
        AttentionInterface.register(name, sound)


def test_a_layer_that_asks_for_another_scale_on_a_tree_is_rejected(llama, monkeypatch):
    layer = llama.model.get_decoder().layers[-1].self_attn
    own = layer.scaling

    def rescale(*_):
        monkeypatch.setattr(layer, "scaling", own * (1.1 if current_pass() else 1))

    with layer.register_forward_pre_hook(rescale):
        config, reason = choose(llama)
    assert config.packing == "padded" and "another softmax scale" in reason


@pytest.mark.parametrize("backward_only", [False, True])
def test_a_wrong_variable_length_kernel_leaves_the_tree_with_blocks(llama, backward_only):
    with kernels(scale_off, backward_only):
        config, _ = choose(llama)
    assert (config.packing, config.varlen) == ("tree", False)
    assert (
        config.attention_note == f"Attention is computed in blocks, since the variable-length kernel {WRONG}."
    )


def test_a_kernel_that_fails_or_gives_nan_gradients_is_not_used(llama):
    def fails(*_, **__):
        raise RuntimeError("no kernel image")

    def nan(*arguments, **options):
        return tuple(grad * torch.nan for grad in flash_attention.backward(*arguments, **options))

    with flash_attention_on_cpu(fails):
        assert choose(llama)[0].attention_note.endswith("kernel fails (no kernel image).")
    with flash_attention_on_cpu(backward=nan):
        assert choose(llama)[0].attention_note.endswith(f"{WRONG}.")


@pytest.mark.parametrize("error", [-1, 1])
def test_a_window_of_real_size_is_checked_to_the_key_once_the_data_reaches_it(tmp_path, error):
    def window_off(options):
        return {"window_size_left": options["window_size_left"] + error}

    engine = engine_of(tiny_data.save_model("phi3", tmp_path / "model", sliding_window=512), tmp_path)
    with kernels(window_off):
        assert choose(engine, 500)[0].varlen and not choose(engine, 600)[0].varlen
    with flash_attention_on_cpu():
        assert choose(engine, 600)[0].varlen


def test_blocks_with_padded_queries_are_checked(llama, monkeypatch):
    def at_the_wrong_end(tensor, sizes):
        return torch.cat([tensor, tensor[:, :, : sizes[2]]], 2)

    monkeypatch.setattr(
        blocks, "functional", type("F", (), vars(blocks.functional) | {"pad": at_the_wrong_end})
    )
    assert choose(llama)[1] == f"attention under a mask {WRONG}"


@pytest.mark.parametrize(("factor", "fault"), [(torch.nan, "gradient is not finite"), (-1, WRONG)])
def test_a_wrong_gradient_beside_right_logprobs_is_rejected(llama, factor, fault):
    def spoil(_module, _inputs, hidden):
        if current_pass() and hidden.requires_grad:
            hidden.register_hook(lambda grad: grad * factor)

    with first_mlp(llama).register_forward_hook(spoil):
        config, reason = choose(llama)
    assert config.packing == "flat" and fault in reason


def rounds_by_neighbours(_module, _inputs, hidden):
    """Changes the last bit of a tenth of the values, and which ones depends on all of them."""
    generator = torch.Generator().manual_seed(int(hidden.detach().view(torch.int16).sum()))
    flips = (torch.rand(hidden.shape, generator=generator) < 0.1).short()
    return hidden + ((hidden.detach().view(torch.int16) ^ flips).view(hidden.dtype) - hidden.detach())


@pytest.mark.parametrize(
    ("family", "packing", "padding"),
    [("llama", "tree", Padding()), ("longrope", "padded", Padding(24, switches_once=True))],
)
def test_rounding_that_depends_on_neighbours_changes_no_choice(tiny, tmp_path, family, packing, padding):
    engine = engine_of(tiny(family), tmp_path)
    with first_mlp(engine).register_forward_hook(rounds_by_neighbours):
        config, _ = choose(engine)
    assert (config.packing, config.padding) == (packing, padding)


def test_a_token_that_goes_to_another_expert_on_one_row_is_no_fault(llama):
    def jolt(rows, _module, inputs, hidden):
        return hidden.flip(-1) if current_pass() and inputs[0][0, -1] in rows else hidden

    with llama.evaluating():
        last_tokens = [reference.row[-2] for reference in OwnPass(llama).references()]
    for rows, packing in ((last_tokens[:1], "tree"), (last_tokens, "flat")):
        with llama.model.get_input_embeddings().register_forward_hook(partial(jolt, rows)):
            assert choose(llama)[0].packing == packing


def test_a_leak_that_no_gradient_shows_is_rejected(llama):
    def leak(_module, _inputs, hidden):
        return hidden + hidden.detach().cumsum(1)

    with first_mlp(llama).register_forward_hook(leak):
        config, reason = choose(llama)
    assert config.packing == "padded" and "affect each other" in reason


def test_attention_dropout_and_chunks_are_told_apart_by_layer(tiny, tmp_path):
    with flash_attention_on_cpu():
        assert not choose(engine_of(tiny(), tmp_path / "dropout", **{"model.dropout": True}))[0].varlen
        note = choose(engine_of(tiny("llama4_text"), tmp_path / "chunks"))[0].attention_note
    assert note == "Attention is one variable-length call in 1 of 4 layers, and blocks in the rest."


def test_an_overflow_in_fp16_is_told_from_any_other_fault(tiny, tmp_path):
    engine = engine_of(tiny(), tmp_path, "fp16")
    with (
        first_mlp(engine).register_forward_hook(lambda _, __, hidden: hidden * 1e9),
        pytest.raises(NotFinite),
    ):
        choose(engine)


def test_swapped_kernels_may_round_apart_but_not_give_other_results(llama):
    def hooked(hook):
        return partial(first_mlp(llama).register_forward_hook, hook)

    with llama.evaluating():
        assert not OwnPass(llama).differs_under(hooked(rounds_by_neighbours))
        assert OwnPass(llama).differs_under(hooked(lambda _, __, hidden: 1.5 * hidden))
