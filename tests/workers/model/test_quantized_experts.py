"""`model.quantization` covers experts, trains as on their rounded values, and keeps no dequantized copy."""

import sys

import pytest
import torch
import transformers
from bitsandbytes import functional
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support import local
from tests.support.local import make_job
from tests.support.quantized import held_by, rounded, rounded_copy, spec_of
from tests.support.warm_ranks import WarmRanks
from tests.support.yardstick import assert_equals_plain_loop
from workers.compat import quantized_tensor
from workers.compat.quantized_tensor import QuantizedTensor, quantize
from workers.errors import InputError
from workers.model.load import CPU, load_model, load_skeleton
from workers.model.quantization import loading
from workers.model.quantization.weight_bytes import parameter_bytes, quantize_skeleton
from workers.model.quantization_checks import check_quantization
from workers.sections import Model

PROJECTIONS = r"(?<!router\.)(?<!mamba\.out_)(?<!mixer\.out_)(proj(?!_bias)\w*|_linear)(\.weight)?$"
IDS = torch.arange(2, 14)[None]


def later(*values):
    return pytest.param(*values, marks=pytest.mark.acceptance)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(5, 16, 24), (3, 7, 10)], ids=["whole blocks", "blocks span experts"])
def test_a_quantized_stack_has_the_rounded_values_however_it_is_read(monkeypatch, kind, shape):
    monkeypatch.setattr(quantized_tensor, "_QUANTIZED_AT_ONCE", 2)
    monkeypatch.setattr(quantized_tensor, "_DEQUANTIZED_AT_ONCE", 3)
    torch.manual_seed(0)
    weight, left, right = torch.randn(shape), torch.randn(*shape[:2], 2), torch.randn(shape[0], 2, shape[2])
    stack, expected, some = quantize(weight, kind, CPU), rounded(weight, kind), torch.tensor([2, 0, 2])
    assert not torch.allclose(expected, weight, atol=1e-3)
    for read in (
        lambda w: w,
        lambda w: w[-1].T,
        lambda w: w[some],
        lambda w: w[some[None]],
        lambda w: w[:, some],
        lambda w: w.mT[some],
        lambda w: w.chunk(2, -1)[1],
        lambda w: w.reshape(-1, shape[2])[3:],
        lambda w: torch.baddbmm(w, left, right, alpha=0.5)[some],
        lambda w: torch.nn.functional.linear(right[0], torch.baddbmm(w, left, right)[1]),
    ):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                torch.testing.assert_close(read(stack).clone(), read(expected))
    for write in (
        lambda w: w.data.add_(1),
        lambda w: torch.neg(weight, out=w),
        lambda w: torch._foreach_zero_([w]),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write(stack)


@pytest.mark.parametrize(
    ("family", "kind", "checkpointing"),
    [
        ("qwen3_moe", "nf4", True),
        later("qwen3_moe", "nf4", False),
        later("qwen3_moe", "int8", False),
        later("gpt_oss", "nf4", False),
        later("mixtral", "int8", True),
        later("llama4_text", "nf4", True),
        later("deepseek_v3", "nf4", False),
        later("gemma4_moe", "nf4", True),
        later("qwen3_next", "nf4", True),
        later("nemotron_h", "nf4", False),
        later("falcon_h1", "nf4", True),
        later("granitemoehybrid", "nf4", True),
    ],
)
def test_qlora_equals_the_plain_loop_on_rounded_weights(tiny, tmp_path, family, kind, checkpointing):
    settings = {"model.quantization": kind, "compute.activation_checkpointing": checkpointing}
    job = make_job(tiny(family), tmp_path, settings)
    check_quantization(job.spec)
    history = local.train(job)
    adapter = local.tensors(local.weights_folder(job))
    assert family == "falcon_h1" or any(".experts." in name for name in adapter)
    assert_equals_plain_loop(
        job, history, rounded_copy(tiny(family), kind, PROJECTIONS, tmp_path / "rounded")
    )


def test_a_router_that_is_a_linear_layer_is_left_exact(tiny):
    def router(**settings):
        model = load_model(Model(name=tiny("gemma4_moe"), quantization="nf4", **settings), torch.float32)
        layer = model.model.layers[0]
        return layer.router.proj.weight.dtype, isinstance(layer.experts.down_proj, QuantizedTensor)

    assert router() == (torch.float32, True)
    assert router(quantize_experts=False) == (torch.uint8, False)  # as transformers has it


def test_one_stack_at_a_time_is_held_unquantized_while_loading(tiny, monkeypatch):
    seen, alive = [], []

    def watched(weight, *rest):
        alive.append(sum(not storage.expired() for storage in seen))
        seen.append(StorageWeakRef(weight.untyped_storage()))
        return quantize(weight, *rest)

    monkeypatch.setattr(loading, "quantize", watched)
    load_model(Model(name=tiny("qwen3_moe"), quantization="nf4"), torch.float32)
    assert alive == [0] * 4


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_no_dequantized_experts_wait_for_the_backward_pass(tiny, monkeypatch, implementation):
    model = load_model(Model(name=tiny("qwen3_moe"), quantization="nf4"), torch.float32)
    model.set_experts_implementation(implementation)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks))
    copies, dequantize, saved = [], functional.dequantize_4bit, []

    def watched(*arguments, **options):
        assert all(copy.expired() for copy in copies)
        values = dequantize(*arguments, **options)
        copies.append(StorageWeakRef(values.untyped_storage()))
        return values

    monkeypatch.setattr(functional, "dequantize_4bit", watched)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        loss = model(IDS, labels=IDS).loss
    forward = len(copies)
    assert forward >= 4 and all(copy.expired() for copy in copies)
    assert any(isinstance(tensor, QuantizedTensor) for tensor in saved)
    loss.backward()
    assert len(copies) > forward
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("family", ["nemotron_h", later("gpt_oss"), later("qwen3_5_moe"), later("gpt2")])
def test_the_skeleton_counts_the_bytes_that_the_model_holds(tiny, family, kind):
    spec = spec_of(tiny(family), {"model.quantization": kind})
    model, skeleton = load_model(spec.model, torch.float32), load_skeleton(spec.model)
    whole = count(skeleton, torch.float32)
    quantize_skeleton(skeleton, spec)
    assert count(skeleton, torch.float32) == count(model, torch.float32) == held_by(model) < whole


def count(model, dtype):
    return sum(parameter_bytes(parameter, dtype) for parameter in model.parameters())


QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128}


@pytest.mark.parametrize(
    ("kind", "sizes", "gigabytes"),
    [
        ("mixtral", {}, (91.4, 24.5)),
        later("qwen3_moe", QWEN3_30B, (59.7, 16.7)),
        later("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, (40.9, 12.5)),
    ],
)
def test_most_of_a_real_model_is_its_experts(tmp_path, kind, sizes, gigabytes):
    transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path)
    for experts, expected in zip((False, True), gigabytes, strict=True):
        spec = spec_of(tmp_path, {"model.quantization": "nf4", "model.quantize_experts": experts})
        quantize_skeleton(skeleton := load_skeleton(spec.model), spec)
        assert count(skeleton, torch.bfloat16) / 1e9 == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(("family", "saved"), [("llama", "mlp"), ("qwen3_moe", "experts")])
def test_quantized_weights_cannot_be_trained_in_full(tiny, family, saved):
    def check(*modules):
        check_quantization(
            spec_of(tiny(family), {"model.quantization": "nf4", "lora.modules_to_save": [*modules]})
        )

    check("lm_head", "norm")
    with pytest.raises(InputError, match=f'"{saved}" cannot be trained'):
        check(saved)


@pytest.mark.acceptance
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is for Linux")
@pytest.mark.parametrize(("dtype", "rtol"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_two_workers_under_zero2_equal_one(tiny, tmp_path, dtype, rtol):
    settings = {"model.quantization": "nf4", "model.dtype": dtype}
    sharded = settings | {"compute.workers": 2, "compute.strategy": "zero2"}
    ranks = WarmRanks()
    try:
        on_two = ranks.run(local.train, make_job(tiny("qwen3_moe"), tmp_path / "two", sharded))
    finally:
        ranks.stop()
    on_one = local.train(make_job(tiny("qwen3_moe"), tmp_path / "one", settings))
    torch.testing.assert_close(local.column(on_two, "loss"), local.column(on_one, "loss"), rtol=rtol, atol=0)
