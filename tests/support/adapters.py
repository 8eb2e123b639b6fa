"""Adapters as other tools save them, with plain PEFT."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

IDS = [7, 30, 31, 5, 100, 9, 44, 12]


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def save_adapter(base, folder, loader=AutoModelForCausalLM, **options):
    """Saves an adapter whose weights have moved from their start, and returns it as plain PEFT reloads it."""
    torch.manual_seed(0)
    options = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "down_proj"]} | options
    model = get_peft_model(loader.from_pretrained(base), LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    Path(folder, "README.md").unlink()
    return PeftModel.from_pretrained(loader.from_pretrained(base), folder).eval()
