"""Loads a subject as its users will: by plain PEFT and transformers."""

from typing import Any

import torch
from safetensors import SafetensorError

from orchestrator.answers import settings_for
from orchestrator.using.subject import Subject
from workers.errors import InputError, first_line, lacks_memory
from workers.model.files import load_config, load_tokenizer
from workers.model.generate import load_saved

CPU = torch.device("cpu")


def prompting(subject: Subject) -> tuple[Any, dict[str, Any]]:
    """Its tokenizer, and the contents of its generation.json."""
    load_config(subject.spec.model)  # whose errors say the most
    tokenizer = load_tokenizer(subject.spec.model, subject.spec.vision)
    return tokenizer, settings_for(subject.spec, tokenizer, subject.is_plain_text)


def load(
    folder: str, base: str | None, tokenizer: Any, settings: dict[str, Any], device: torch.device
) -> Any:
    try:
        network = load_saved(folder, base, tokenizer, settings, device)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        if lacks_memory(error):
            raise
        fix = "Check that its files are whole" + f", and fit {base}" * (base not in (None, folder))
        raise InputError(f"{folder} cannot be loaded ({first_line(error)}). {fix}.") from None
    if settings["quantization"]:
        from workers.model.quantized import make_trainable

        make_trainable(network)  # so that it computes as it did in training
    return network
