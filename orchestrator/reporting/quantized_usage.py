"""The parts of a model card's program that give it the quantized base which the adapter was trained on."""

from dataclasses import dataclass
from typing import Any

_IMPORTS = {"nf4": "from bitsandbytes.functional import dequantize_4bit, quantize_4bit\n", "int8": ""}
_ROUNDING = {
    "nf4": [
        'packed = quantize_4bit(weight.data.flatten(), quant_type="nf4", compress_statistics=True)',
        "weight.data = dequantize_4bit(*packed).view(weight.shape)",
    ],
    "int8": [
        "scales = weight.data.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 127",
        "weight.data = ((weight.data / scales).round() * scales).to(weight.dtype)",
    ],
}


@dataclass(frozen=True)
class QuantizedUsage:
    imports: str = ""  # whole lines
    keywords: str = ""  # for the base's `from_pretrained`, after a comma
    rounding: str = ""  # whole lines, to run once `model` exists


def quantized_usage(settings: dict[str, Any], is_adapter: bool) -> QuantizedUsage:
    """`settings` is the contents of generation.json, which may be anyone's."""
    kind = settings.get("quantization")
    method = (
        settings.get("stored_quantization") if is_adapter else None
    )  # a whole model was saved unquantized
    if not (kind or method):
        return QuantizedUsage()
    # These load torch, which the driver can otherwise do without.
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    from workers.model.standalone.quantization import QUANTIZATION

    if stored := AUTO_QUANTIZATION_CONFIG_MAPPING.get(method):  # a bitsandbytes checkpoint needs no keywords
        name, keywords = stored.__name__, {"dequantize": True}
    elif kind in QUANTIZATION:
        name, keywords = "BitsAndBytesConfig", dict(QUANTIZATION[kind])
        if skipped := settings.get("unquantized"):
            keywords["llm_int8_skip_modules"] = skipped
    else:
        return QuantizedUsage()
    listed = ", ".join(f"{key}={_literal(value)}" for key, value in keywords.items())
    imports, call = f"from transformers import {name}\n", f", quantization_config={name}({listed})"
    if kind not in QUANTIZATION or not (pattern := settings.get("quantized_weights")):
        return QuantizedUsage(imports, call)
    lines = [
        "# Training quantized these weights too. This gives them the same values, but does not shrink them.",
        "for key, weight in model.named_parameters():",
        f'    if re.search({_literal(pattern)}, key.replace(".base_layer", "")):',
        *(f"        {line}" for line in _ROUNDING[kind]),
    ]
    return QuantizedUsage(
        f"import re\n{_IMPORTS[kind]}{imports}", call, "".join(f"{line}\n" for line in lines)
    )


def _literal(value: Any) -> str:
    text = repr(value)
    return text if '"' in text or "\\'" in text else text.replace("'", '"')
