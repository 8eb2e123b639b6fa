"""Quantized bases on a GPU: their values, their training, and the memory that they really take."""

import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import local
from tests.support.local import make_job
from tests.support.processes import on_ranks
from tests.support.tiny import save_model
from workers.compat.quantized_tensor import quantize
from workers.model.load import load_model
from workers.model.quantization.weight_bytes import parameter_bytes
from workers.sections import Model

pytest.importorskip("bitsandbytes")
from tests.support import quantized

GPU = torch.device("cuda:0")
LARGE = {"num_hidden_layers": 16, "hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 32}


def train_each(jobs):
    return list(map(local.train, jobs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_stack_has_the_values_that_the_cards_program_gives(kind, dtype):
    weight = torch.randn(8, 1024, 1088, device=GPU, dtype=dtype)
    stack, some = quantize(weight, kind, GPU), torch.tensor([5, 0, 5], device=GPU)
    expected = quantized.rounded(weight if kind == "nf4" else weight.float(), kind).to(dtype)
    torch.testing.assert_close([stack.clone(), stack[some]], [expected, expected[some]])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"model.quantization": "nf4"}),
        ("qwen3_moe", {"model.quantization": "int8", "compute.activation_checkpointing": True}),
        ("gpt_oss", {"model.quantization": "nf4", "model.dtype": "fp16"}),
        ("llama4_text", {"model.quantization": "nf4", "compute.activation_checkpointing": True}),
        ("nemotron_h", {"model.quantization": "nf4"}),
    ],
    ids=str,
)
def test_half_precision_trains_as_fp32_does(tiny, tmp_path, family, settings):
    settings = settings | {"eval.metrics": ["exact_match"], "eval.generation.max_new_tokens": 4}
    jobs = [
        make_job(tiny(family), tmp_path / str(i), settings | change, use_gpu=True)
        for i, change in enumerate([{}, {"model.dtype": "fp32"}])
    ]
    half, full = on_ranks(train_each, tmp_path, jobs, count=1, backend="nccl")
    torch.testing.assert_close(local.column(half, "loss"), local.column(full, "loss"), rtol=0.05, atol=0)
    assert half[-1]["eval_loss"] < half[0]["eval_loss"]


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "nf4", "int8"])
def test_a_stored_format_trains_as_its_twin(tiny, tmp_path, name):
    if name == "mxfp4":
        pair = quantized.mxfp4_checkpoint(tmp_path)
    elif name == "fp8":
        pair = quantized.fp8_checkpoint(tiny("qwen3_moe"), tmp_path)
    else:  # whole blocks in a row, since the twin is dequantized on the CPU
        wide = save_model("llama", tmp_path / "wide", hidden_size=64, intermediate_size=128)
        pair = quantized.bitsandbytes_checkpoint(wide, name, tmp_path, torch.bfloat16)
    settings = {"model.dtype": "fp32"} | ({"model.quantization": "nf4"} if name == "mxfp4" else {})
    jobs = [make_job(model, tmp_path / str(i), settings, use_gpu=True) for i, model in enumerate(pair)]
    local.assert_same_training(*on_ranks(train_each, tmp_path, jobs, count=1, backend="nccl"), rtol=1e-3)


def test_experts_are_never_all_held_in_16_bits(tmp_path):
    folder = save_model("qwen3_moe", tmp_path, **LARGE)
    in_16_bits = 16 * 32 * 3 * 512 * 256 * 2
    torch.ones(8, 8, device=GPU, requires_grad=True).matmul(torch.ones(8, 8, device=GPU)).sum().backward()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()  # with cuBLAS's workspaces

    model = load_model(Model(name=folder, quantization="nf4"), torch.bfloat16, GPU)
    held, loading = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    assert held == pytest.approx(sum(parameter_bytes(p, torch.bfloat16) for p in model.parameters()), rel=0.1)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=1, target_modules=["q_proj"], target_parameters=stacks))
    torch.cuda.reset_peak_memory_stats()
    ids = torch.arange(2, 18, device=GPU)[None]
    with torch.autocast("cuda", torch.bfloat16):
        model(ids, labels=ids).loss.backward()
    training = torch.cuda.max_memory_allocated() - before
    print(f"16 bits {in_16_bits:,}; held {held:,}; loading {loading:,}; training {training:,}")
    assert max(loading, training) < 0.7 * in_16_bits
