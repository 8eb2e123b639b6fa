"""Tiny checkpoints in published quantized formats, each with an ordinary twin that has the same values."""

import json
import re
import shutil
from pathlib import Path
from types import FunctionType

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import tiny
from workers.spec import Spec

WEIGHTS = "model.safetensors"
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rounded(weight, kind):
    if kind == "nf4":
        packed = quantize_4bit(weight.flatten(), quant_type="nf4", compress_statistics=True)
        return dequantize_4bit(*packed).view(weight.shape)
    scales = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / scales).round() * scales


def rounded_copy(source, kind, names, folder):
    """Saves an fp32 model in which the weights that match `names` were quantized and dequantized."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    linear = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=BitsAndBytesConfig(**BITSANDBYTES[kind]), device_map={"": "cpu"}
    )
    for name, weight in model.named_parameters():
        if weight.ndim == 3 and re.search(names, name):
            weight.data = rounded(weight.data, kind)
        elif weight.ndim == 2 and re.search(names, name):
            weight.data = dequantize_module_weight(linear.get_submodule(name.removesuffix(".weight"))).float()
    return _save(model, folder)


def bitsandbytes_checkpoint(source, kind, folder, dtype=torch.float32, **options):
    """Returns the checkpoint, as transformers saves it, and its twin."""
    wanted = BitsAndBytesConfig(**BITSANDBYTES[kind], **options)
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, quantization_config=wanted, device_map={"": "cpu"}
    )
    stored = _save(model, folder / "stored")
    twin = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).float()
    for name, module in model.named_modules():
        if type(module).__module__.startswith("bitsandbytes"):
            if kind == "nf4":
                module.weight.quant_state.dtype = torch.float32
            twin.get_submodule(name).weight.data = dequantize_module_weight(module).float()
    return stored, _save(twin, folder / "twin")


def mxfp4_checkpoint(folder):
    """A gpt-oss whose experts are random 4-bit floats, with a power of two for each 32 of them."""
    source = str(folder / "source")
    tiny.save_model("gpt_oss", source, intermediate_size=32)
    stored, twin = {}, load_file(Path(source, WEIGHTS))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in twin.items():
        if not name.endswith("_proj"):
            stored[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-6, -3, codes.shape[:-1], generator=generator)
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        twin[name] = (_FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return variant(source, folder / "stored", config, stored), variant(source, folder / "twin", None, twin)


def fp8_checkpoint(source, folder, side=16, scale_name="weight_scale_inv"):
    """Projections in 8-bit floats, with a scale for each block of `side` by `side`."""
    stored, twin = {}, load_file(Path(source, WEIGHTS))
    for name, tensor in twin.items():
        if not name.endswith("_proj.weight"):
            stored[name] = tensor
            continue
        scales = torch.nn.functional.max_pool2d(tensor.abs()[None], side, ceil_mode=True)[0] / 448
        spread = torch.kron(scales, torch.ones(side, side))[: len(tensor), : tensor.shape[1]]
        stored[name] = (tensor / spread).to(torch.float8_e4m3fn)
        stored[name.removesuffix("weight") + scale_name] = scales
        twin[name] = stored[name].float() * spread
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    return variant(source, folder / "stored", config, stored), variant(source, folder / "twin", None, twin)


def variant(source, folder, quantization_config, tensors=None):
    """Copies a model's folder, with these tensors or else none."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    if tensors:
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    if quantization_config:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return str(folder)


def _save(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def spec_of(model, settings=None):
    tree = {"name": "test", "output": "runs", "model": {"name": str(model)}, "data": {"train": "rows.jsonl"}}
    return Spec.model_validate(tree).with_params(settings or {})


def held_by(model):
    """Sums the memory of the tensors that the weights refer to, but for the constant tables of values."""
    storages, seen, pending = {}, set(), list(model.parameters())
    while pending:
        if id(item := pending.pop()) in seen or isinstance(item, torch.nn.Module):
            continue
        seen.add(id(item))
        if isinstance(item, QuantState):
            pending += [item.absmax, item.state2]
        elif isinstance(item, FunctionType):
            pending += [cell.cell_contents for cell in item.__closure__ or []]
        elif isinstance(item, torch.Tensor):
            pending += vars(item).values()
            if item.ndim and not item.is_meta and item.data_ptr():
                storages[item.data_ptr()] = item.nbytes
    return sum(storages.values())
