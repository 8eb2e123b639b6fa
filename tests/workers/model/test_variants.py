"""rsLoRA, DoRA, quantized bases and 8-bit optimizers match plain training, reload and resume."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import local, plain
from tests.support import tiny as tiny_data
from tests.support.local import EVAL_ROWS, Listener, identical, make_job, tensors, weights_folder
from tests.support.yardstick import assert_equals_plain_loop
from workers.contract.checkpoint import OPTIMIZER
from workers.contract.protocol import GenerateSamples, Segment
from workers.generation.pyfunc import PyfuncModel
from workers.runtime.worker import Worker

QUANTIZED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
WIDE = {"lora.r": 128}  # bitsandbytes keeps the moments of fewer than 4,096 weights in fp32


def without_repacking(model):
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def dequantized_copy(model, kind, folder):
    """Saves an ordinary fp32 model whose weights have been quantized and dequantized."""
    quantized = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=BitsAndBytesConfig(**QUANTIZED[kind]), device_map={"": "cpu"}
    )
    copy = AutoModelForCausalLM.from_pretrained(model)
    for name, module in quantized.named_modules():
        if type(module).__module__.startswith("bitsandbytes"):
            weight, target = dequantize_module_weight(module).float(), copy.get_submodule(name)
            target.weight.data = weight if isinstance(target, torch.nn.Linear) else weight.T.contiguous()
    copy.save_pretrained(folder)
    tiny_data.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("variant", "architecture"),
    [
        ("rslora", "llama"),
        pytest.param("dora", "llama", marks=pytest.mark.slow),
        pytest.param("dora", "gpt2", marks=pytest.mark.slow),
    ],
)
def test_a_variant_equals_the_plain_loop_and_reloads(tiny, tmp_path, variant, architecture):
    job = make_job(tiny(architecture), tmp_path, {"lora.variant": variant})
    history = local.train(job)
    assert_equals_plain_loop(job, history, **{f"use_{variant}": True})
    reloaded = plain.saved_loss(weights_folder(job), EVAL_ROWS, tiny(architecture))
    assert reloaded == pytest.approx(history[-1]["eval_loss"], rel=1e-5)
    with pytest.raises(AssertionError):
        assert_equals_plain_loop(job, history)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_qlora_equals_the_plain_loop_on_dequantized_weights(tiny, tmp_path, kind, architecture):
    job, listener = make_job(tiny(architecture), tmp_path, {"model.quantization": kind}), Listener()
    history = local.train(job, Worker(job, listener))  # it evaluates between steps
    assert listener.notes[0].startswith("Packing: tree.")
    assert_equals_plain_loop(
        job, history, dequantized_copy(tiny(architecture), kind, tmp_path / "dequantized")
    )
    with pytest.raises(AssertionError):
        assert_equals_plain_loop(job, history)


# In int8, bitsandbytes also quantizes each layer's input, which training did not.
@pytest.mark.parametrize(("kind", "tolerance"), [("nf4", 1e-5), ("int8", 1e-3)])
def test_plain_peft_gets_the_reported_loss_on_a_quantized_base(tiny, tmp_path, kind, tolerance):
    job = make_job(tiny(), tmp_path, {"model.quantization": kind})
    reported = local.train(job)[-1]["eval_loss"]
    model = AutoPeftModelForCausalLM.from_pretrained(
        weights_folder(job), quantization_config=BitsAndBytesConfig(**QUANTIZED[kind]), device_map={"": "cpu"}
    )
    with torch.no_grad():
        loss = plain.mean_nll(without_repacking(model).eval(), tiny_data.tokenizer(), EVAL_ROWS)
    assert loss.item() == pytest.approx(reported, rel=tolerance)


def test_a_saved_qlora_adapter_answers_on_the_base_that_it_was_trained_on(tiny, tmp_path):
    job = make_job(tiny(), tmp_path, {"model.quantization": "nf4", "eval.generation.max_new_tokens": 12})
    worker = Worker(job, Listener())
    local.train(job, worker)
    samples = worker.do(GenerateSamples({}, folder := str(weights_folder(job)))).samples
    tiny_data.tokenizer().save_pretrained(folder)
    settings = {"chat": True, "system": None, "stop_ids": [1, 5], "max_new_tokens": 12}
    quantized, unquantized = (
        PyfuncModel(folder, settings | {"trust_remote_code": False, "quantization": kind}).predict(
            [sample["prompt"] for sample in samples]
        )
        for kind in ("nf4", None)
    )
    assert quantized == [sample["answer"] for sample in samples] != unquantized


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw_8bit"])
def test_an_eight_bit_optimizer_follows_adamw_with_a_byte_a_moment(tiny, tmp_path, optimizer):
    job = make_job(tiny(), tmp_path, WIDE | {"lora.modules_to_save": ["embed_tokens"]})
    history = local.train(job, params={"train.optimizer": optimizer})
    local.assert_same_training(history, local.train(job, trial="fp32"), rtol=0.01)
    state = load_file(local.checkpoint_folder(job) / OPTIMIZER)
    kinds = {name: tensor.dtype for name, tensor in state.items() if name.endswith("state2")}
    assert {kind for name, kind in kinds.items() if "lora_A" in name} == {torch.uint8}
    assert {kind for name, kind in kinds.items() if "embed_tokens" in name} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "params"),
    [
        ({}, {"lora.variant": "dora"}),
        ({"model.quantization": "nf4"}, {"lora.variant": "dora"}),
        ({"model.quantization": "nf4"}, WIDE | {"train.optimizer": "adamw_8bit"}),
        ({"model.quantization": "int8"}, {"lora.variant": "dora"}),
    ],
    ids=str,
)
def test_it_resumes_bit_for_bit_and_leaves_the_base_as_it_was(tiny, tmp_path, settings, params):
    job, params = make_job(tiny(), tmp_path, settings), params | {"lora.dropout": 0.2}
    worker = Worker(job, Listener())
    local.train(job, worker, "before")
    worker.do(Segment("resumed", params, 2))
    for trial in ("uninterrupted", "resumed"):
        local.train(job, worker, trial, params)
    local.train(job, worker, "after")
    before, uninterrupted, resumed, after = (
        tensors(weights_folder(job, trial)) for trial in ("before", "uninterrupted", "resumed", "after")
    )
    assert identical(resumed, uninterrupted) and identical(before, after) and not identical(before, resumed)
