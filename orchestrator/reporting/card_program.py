"""The program in a model card, which answers as `generate` does with plain transformers and PEFT."""

import inspect
import json
from typing import Any

from orchestrator.reporting.formatting import load_template
from orchestrator.reporting.quantized_usage import quantized_usage
from workers.data.images.decode import to_rgb
from workers.generation.prompt_defaults import PromptDefaults
from workers.model.special_tokens import get_trained_tokens

_DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
_DTYPES = {
    "auto": '"auto" if device == "cuda" else torch.float32',
    "fp32": "torch.float32",
    "bf16": "torch.bfloat16",
    "fp16": "torch.float16",
}


def card_program(settings: dict[str, Any], tokenizer: dict[str, Any], dtype: str, is_adapter: bool) -> str:
    """`settings` and `tokenizer` are the contents of generation.json and tokenizer_config.json.

    It spells out what an export's template would fill in, since a run's own folders have the plain template.
    """
    defaults, has_images = PromptDefaults.model_validate(settings), bool(settings.get("images"))
    prompt = "Hello".join(defaults.prompt_format or ["", ""])
    texts = {"system": defaults.system, "user": prompt}
    in_parts = has_images or settings.get("content_parts")
    messages: list[dict[str, Any]] = [
        {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
        for role, text in texts.items()
        if text
    ]
    if has_images:
        messages[-1]["content"].insert(0, {"type": "image"})
    keywords = ", tools=tools" if defaults.tools else ""
    if options := tokenizer.get("chat_template_kwargs"):
        keywords += f", **{options!r}"
    formats = [mapping.format.prompt for mapping in defaults.columns if mapping.format]
    comments = [f"# Prompts were made by {text!r}\n" for text in dict.fromkeys(formats) if text]
    trims = {method: settings.get(f"reply_{method}") for method in ("prefix", "suffix")}
    return load_template("usage.py.jinja").render(
        settings=settings,
        is_adapter=is_adapter,
        trained_tokens=get_trained_tokens(tokenizer),
        trust=", trust_remote_code=True" if settings["trust_remote_code"] else "",
        quantized=quantized_usage(settings, is_adapter),
        placement=f"{_DEVICE}\ndtype = {_DTYPES[dtype]}",
        to_rgb=inspect.getsource(to_rgb),
        format_comment="".join(comments),
        prompt=json.dumps(prompt, ensure_ascii=False),
        messages=messages,
        tools=f"tools = {defaults.tool_list!r}\n" if defaults.tools else "",
        template_kwargs=keywords,
        trimming="".join(f".remove{method}({text!r})" for method, text in trims.items() if text),
    )
