"""The parts of a model card's program that give it the quantized base which the adapter was trained on."""

from dataclasses import dataclass
from typing import Any

# For bitsandbytes' layers: what `use_training_kernels` does.
_KERNELS = {
    "nf4": """\
for layer in model.modules():
    if isinstance(layer, bnb.nn.Linear4bit):
        layer.compute_dtype = layer.weight.quant_state.dtype = model.config.dtype
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds more, and refuses some sizes
""",
    "int8": """\
def weights_only(layer, x):  # as in training, which did not quantize the inputs
    weight = layer.weight.data * (layer.weight.SCB[:, None] / 127)
    return torch.nn.functional.linear(x, weight.to(x.dtype), layer.bias)
for layer in model.modules():
    if isinstance(layer, bnb.nn.Linear8bitLt):
        layer.forward = weights_only.__get__(layer)
""",
}
_CASTING = """\
for weight in model.parameters():  # transformers may leave a quantized checkpoint's in its own dtype
    if type(weight) is torch.nn.Parameter and weight.dtype in (torch.bfloat16, torch.float16):
        weight.data = weight.data.to(model.config.dtype)
"""
# For the other weights: the values of a `QuantizedTensor`.
_MATCHING = """\
# Training quantized these weights too. This gives them the same values, but does not shrink them.
for key, weight in model.named_parameters():
    if re.search({pattern}, key.replace(".base_layer", "")):
"""
_ROUNDING = {
    "nf4": """\
        packed = bnb.functional.quantize_nf4(weight.data.flatten(), compress_statistics=True)
        weight.data = bnb.functional.dequantize_nf4(*packed).view(weight.shape)
""",
    "int8": """\
        scales = weight.data.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 127
        weight.data = ((weight.data / scales).round() * scales).to(weight.dtype)
""",
}


@dataclass(frozen=True)
class QuantizedUsage:
    imports: str = ""  # whole lines
    keywords: str = ""  # for the base's `from_pretrained`, after a comma
    rounding: str = ""  # whole lines, to run once `model` exists


def quantized_usage(settings: dict[str, Any], is_adapter: bool) -> QuantizedUsage:
    """`settings` is the contents of generation.json."""
    kind = settings.get("quantization")
    method = settings.get("stored_quantization") if is_adapter else None  # a whole model is saved unquantized
    if not (kind or method):
        return QuantizedUsage()
    # These load torch, which the driver can otherwise do without.
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    from workers.model.quantization.loading import BITSANDBYTES, QUANTIZATION

    imports = "import bitsandbytes as bnb\n" if kind or method == BITSANDBYTES else ""
    if method == BITSANDBYTES:
        return QuantizedUsage(imports, rounding="".join([_CASTING, *_KERNELS.values()]))
    if stored := AUTO_QUANTIZATION_CONFIG_MAPPING.get(method):
        name, keywords, lines = stored.__name__, {"dequantize": True}, _CASTING
    elif kind in QUANTIZATION:
        name, keywords, lines = "BitsAndBytesConfig", dict(QUANTIZATION[kind]), _KERNELS[kind]
        if skipped := settings.get("unquantized"):
            keywords["llm_int8_skip_modules"] = skipped
    else:
        return QuantizedUsage()
    if kind in QUANTIZATION and (pattern := settings.get("quantized_weights")):
        imports = f"import re\n{imports}"
        lines += _MATCHING.format(pattern=_literal(pattern)) + _ROUNDING[kind]
    listed = ", ".join(f"{key}={_literal(value)}" for key, value in keywords.items())
    return QuantizedUsage(
        f"{imports}from transformers import {name}\n", f", quantization_config={name}({listed})", lines
    )


def _literal(value: Any) -> str:
    text = repr(value)
    return text if '"' in text or "\\'" in text else text.replace("'", '"')
