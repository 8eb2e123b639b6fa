"""Packing, budgets and activation checkpointing change the cost, not the result."""

import json

import pytest
import torch

from tests.support import local
from tests.support.local import calls_to, column, make_job
from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import make_pack
from workers.model import logprobs
from workers.model.load import load_model
from workers.model.logprobs import LogProbModel
from workers.sections import Model


@pytest.fixture(scope="module")
def usual(tiny, tmp_path_factory):
    job = make_job(tiny(), tmp_path_factory.mktemp("usual"))
    return local.train(job), job


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"compute.packing": "none"},
        {"compute.packing": "flat"},
        {"compute.packing": "flat", "compute.micro_batch_tokens": 1},
        {"compute.packing": "tree", "compute.micro_batch_tokens": 1},
        {"compute.micro_batch_tokens": 40},
    ],
    ids=str,
)
def test_how_a_step_is_split_changes_nothing(tiny, tmp_path, usual, settings):
    job = make_job(tiny(), tmp_path, settings)
    local.assert_same_training(local.train(job), usual[0])
    local.assert_close_tensors(local.first_moments(job), local.first_moments(usual[1]))


def test_activation_checkpointing_gives_the_same_adapter(tiny, tmp_path, usual):
    job = make_job(tiny(), tmp_path, {"compute.activation_checkpointing": True})
    local.assert_same_training(local.train(job), usual[0])
    weights = local.tensors(local.weights_folder(job))
    assert local.identical(weights, local.tensors(local.weights_folder(usual[1])))
    # B starts at zero, so this shows that both runs trained: 7 projections in each of 2 layers.
    trained = [name for name, tensor in weights.items() if "lora_B" in name and tensor.any()]
    assert len(trained) == len(weights) / 2 == 14


def test_packing_computes_each_token_once_with_no_padding(tiny, tmp_path):
    embedding = lambda module: isinstance(module, torch.nn.Embedding)  # noqa: E731
    shapes, history = calls_to(
        embedding, make_job(tiny(), tmp_path / "flat", {"compute.packing": "flat"}, held_out=[])
    )
    assert shapes == [(1, tokens) for tokens in column(history, "tokens")]
    shapes, _ = calls_to(
        embedding, make_job(tiny(), tmp_path / "none", {"compute.packing": "none"}, held_out=[])
    )
    assert len(shapes) == 14


@pytest.mark.slow
def test_activation_checkpointing_really_recomputes(tiny, tmp_path):
    counts = []
    for flag in (False, True):
        job = make_job(tiny(), tmp_path / str(flag), {"compute.activation_checkpointing": flag}, held_out=[])
        counts.append(len(calls_to(lambda module: type(module).__name__ == "LlamaMLP", job)[0]))
    assert counts[1] == 2 * counts[0]


def example(ids, trained_from=1):
    return Example((TokenSequence.of(ids, [float(i >= trained_from) for i in range(len(ids))]),))


def logprobs_of(model, examples, packed=True, chunks=1):
    with torch.no_grad():
        forward_config = logprobs.ForwardConfig("flat" if packed else "none", chunked=True)
        return LogProbModel(model)(make_pack(examples, torch.device("cpu")), forward_config, chunks)


@pytest.mark.parametrize(
    ("architecture", "packed", "isolated"),
    [("llama", True, True), ("mamba", False, True), ("mamba", True, False)],
)
def test_an_example_is_blind_to_its_neighbour(tiny, architecture, packed, isolated):
    model = load_model(Model(name=tiny(architecture)), torch.float32)
    second = example([20, 21, 22, 23])
    for neighbour in ([7, 8, 9], [70, 80, 90]):
        together = logprobs_of(model, [example(neighbour), second], packed)
        assert len(together) == 2 + 3  # its first token is no target
        assert torch.allclose(together[2:], logprobs_of(model, [second]), atol=1e-5) == isolated


def test_logits_are_computed_only_at_trained_positions_and_in_chunks(tiny, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 320 * 4)
    model, rows = load_model(Model(name=tiny()), torch.float32), []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[-2]))
    examples = [example(list(range(50)), trained_from=40)]
    chunks = LogProbModel(model).chunks_for(
        make_pack(examples, torch.device("cpu")), logprobs.ForwardConfig("flat", True)
    )
    logprobs_of(model, examples, chunks=chunks)
    assert rows == [4, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(tiny, tmp_path, usual, dtype):
    job = make_job(tiny(), tmp_path, {"model.dtype": dtype})
    history = local.train(job)
    local.assert_same_training(history, usual[0], rtol=0.05)
    assert column(history, "loss") != column(usual[0], "loss")
    assert {tensor.dtype for tensor in local.tensors(local.weights_folder(job)).values()} == {torch.float32}


def test_an_fp16_overflow_redoes_the_step_at_a_lower_scale(tiny, tmp_path, usual, monkeypatch):
    monkeypatch.setattr("workers.engine.base.INITIAL_LOSS_SCALE", 2.0**30)
    job = make_job(tiny(), tmp_path, {"model.dtype": "fp16"})
    local.assert_same_training(local.train(job), usual[0], rtol=0.05)
    manifest = (local.checkpoint_folder(job) / "manifest.json").read_text()
    assert 1 < json.loads(manifest)["loss_scale"] < 2**30
