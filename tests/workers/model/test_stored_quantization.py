"""A base that is stored quantized trains as its ordinary twin does, or is refused by name."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import local, quantized
from tests.support.families import FAMILIES
from tests.support.local import make_job
from tests.support.quantized import bitsandbytes_checkpoint, fp8_checkpoint, held_by, spec_of, variant
from tests.support.tiny import save_model, tokenizer
from workers.errors import InputError
from workers.model.load import CPU, load_model, load_settings, load_skeleton
from workers.model.quantization.weight_bytes import parameter_bytes, quantize_skeleton
from workers.model.quantization_checks import check_quantization
from workers.model.saved import load_saved
from workers.sections import Model

IDS = torch.arange(2, 14)[None]
HALF = {"dtype": torch.bfloat16, "bnb_4bit_compute_dtype": torch.float16}  # neither is what the jobs use
FORMATS = {
    "mxfp4": lambda tiny, folder: quantized.mxfp4_checkpoint(folder),
    "fp8": lambda tiny, folder: fp8_checkpoint(tiny("qwen3_moe"), folder),
    "nf4": lambda tiny, folder: bitsandbytes_checkpoint(tiny("qwen3_moe"), "nf4", folder, **HALF),
    "int8": lambda tiny, folder: bitsandbytes_checkpoint(tiny("qwen3_moe"), "int8", folder, **HALF),
}


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            made[name] = FORMATS[name](tiny, tmp_path_factory.mktemp(name))
        return made[name]

    return get


@pytest.mark.parametrize("name", FORMATS)
def test_it_loads_as_its_twin_for_training_and_inference_and_its_size_is_known(checkpoint, name):
    stored, twin = checkpoint(name)
    check_quantization(spec := spec_of(stored))
    model = load_model(spec.model, torch.float32)
    served = load_saved(stored, tokenizer(), load_settings(spec.model, None), CPU)
    expected = load_model(Model(name=twin), torch.float32)(IDS).logits
    torch.testing.assert_close([model(IDS).logits, served(IDS).logits], [expected] * 2)
    quantize_skeleton(skeleton := load_skeleton(spec.model), spec)
    assert sum(parameter_bytes(p, torch.float32) for p in skeleton.parameters()) == held_by(model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mxfp4", {}),
        *(
            pytest.param(*case, marks=pytest.mark.acceptance)
            for case in [
                ("fp8", {}),
                ("nf4", {}),
                ("int8", {}),
                ("mxfp4", {"lora": None}),
                ("fp8", {"lora": None}),
            ]
        ),
    ],
    ids=str,
)
def test_it_trains_as_its_twin(checkpoint, tmp_path, name, settings):
    jobs = [make_job(model, tmp_path / str(i), settings) for i, model in enumerate(checkpoint(name))]
    stored, twin = map(local.train, jobs)
    local.assert_same_training(stored, twin)
    assert stored[-1]["eval_loss"] < stored[0]["eval_loss"]
    if "lora" in settings:
        saved = (load_model(Model(name=str(local.weights_folder(job))), torch.float32) for job in jobs)
        torch.testing.assert_close(*(model(IDS).logits for model in saved))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_a_dequantized_checkpoint_can_be_quantized_again(checkpoint, name, kind):
    stored, twin = checkpoint(name)
    check_quantization(spec := spec_of(stored, {"model.quantization": kind}))
    model, expected = load_model(spec.model, torch.float32), load_model(Model(name=twin), torch.float32)
    exact = expected(IDS).logits
    for key, weight in expected.named_parameters():
        if key.endswith(("_proj", "_proj.weight")):
            weight.data = quantized.rounded(weight.data, kind)
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits)
    assert not torch.allclose(model(IDS).logits, exact, atol=1e-3)
    quantize_skeleton(skeleton := load_skeleton(spec.model), spec)
    assert sum(parameter_bytes(p, torch.float32) for p in skeleton.parameters()) == held_by(model)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "gptq"),
        ({"quant_method": "awq", "bits": 4, "version": "gemm"}, "awq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "compressed-tensors"),
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ({"quant_method": "three-and-a-half-bits"}, "three-and-a-half-bits"),
        ({"group_size": 64, "bits": 4}, "an unnamed format"),
    ],
)
def test_another_format_is_refused_from_its_config_alone(tiny, tmp_path, config, named):
    with pytest.raises(InputError, match=f"stored quantized, in {named}, .* model.quantization: nf4"):
        check_quantization(spec_of(variant(tiny(), tmp_path / "model", config)))


def test_an_unknown_format_is_not_loaded_as_plain_numbers(tiny, tmp_path):
    tensors = load_file(Path(tiny(), quantized.WEIGHTS))
    model = variant(tiny(), tmp_path / "model", {"quant_method": "new"}, tensors)
    with pytest.raises(InputError, match="cannot read weights in new"):
        load_model(Model(name=model), torch.float32)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("nf4", {"lora": None}, "lora: null trains all weights, but .* bitsandbytes"),
        ("int8", {"lora.modules_to_save": ["self_attn"]}, '"self_attn" cannot be trained'),
        ("nf4", {"model.quantization": "nf4"}, "model.quantization: .* Remove the key"),
        ("nf4", {"compute.strategy": "zero3"}, "zero3 cannot partition"),
        ("mxfp4", {"compute.strategy": "zero3"}, "zero3 cannot partition"),
    ],
)
def test_what_does_not_go_with_it_is_refused(checkpoint, name, settings, message):
    with pytest.raises(InputError, match=message):
        check_quantization(spec_of(checkpoint(name)[0], settings))


def test_fp8_that_transformers_would_dequantize_wrongly_is_refused(tiny, tmp_path):
    partial_blocks, _ = fp8_checkpoint(tiny("qwen3_moe"), tmp_path / "partial", side=24)
    other_names, _ = fp8_checkpoint(tiny("qwen3"), tmp_path / "other", side=1, scale_name="weight_scale")
    for attempt in (check_quantization, lambda spec: load_model(spec.model, torch.float32)):
        with pytest.raises(InputError, match=r"blocks of \[24, 24\] that do not divide"):
            attempt(spec_of(partial_blocks))
        with pytest.raises(InputError, match=r"does not apply.*weight_scale"):
            attempt(spec_of(other_names))


def test_partial_blocks_in_a_tower_are_refused_only_if_it_is_quantized(tmp_path):
    tower = FAMILIES["gemma3"][1]["vision_config"] | {"hidden_size": 24}
    text = FAMILIES["gemma3"][1]["text_config"] | {"intermediate_size": 48}
    source = save_model("gemma3", tmp_path / "source", vision_config=tower, text_config=text)
    stored, _ = fp8_checkpoint(source, tmp_path)
    with pytest.raises(InputError, match=r"do not divide model\.vision_tower"):
        check_quantization(spec_of(stored))
    tensors = load_file(file := Path(stored, "model.safetensors"))
    save_file({name: t.clone() for name, t in tensors.items() if not re.search("vision.*scale", name)}, file)
    check_quantization(spec_of(stored))


def test_bitsandbytes_weights_that_cannot_be_used_are_refused(tiny, tmp_path):
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(InputError, match=r"even in .*mamba.out_proj"):
        check_quantization(spec_of(variant(tiny("falcon_h1"), tmp_path / "mixer", config)))
    with pytest.raises(InputError, match="even in lm_head"):
        check_quantization(
            spec_of(variant(tiny(), tmp_path / "head", config | {"llm_int8_skip_modules": ["mlp"]}))
        )
    for part, is_refused in (("self_attn.q_proj", False), ("mlp.experts.0.up_proj", True)):
        tensors = {f"model.layers.0.{part}.weight.absmax": torch.ones(1)}
        spec = spec_of(variant(tiny("qwen3_moe"), tmp_path / part, config, tensors))
        with pytest.raises(InputError, match="experts in a layout") if is_refused else nullcontext():
            check_quantization(spec)
