"""A reference implementation in transformers and PEFT alone, one unpadded example at a time.

As a script, it prints the loss of a saved folder on a JSON Lines file of prompts and completions.
"""

import json
import math
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def labelled(tokenizer, row):
    question = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    question += [{"role": "user", "content": row["prompt"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(
        [*question, {"role": "assistant", "content": row["completion"]}], tokenize=False
    )
    start = len(tokenizer.encode(prompt, add_special_tokens=False))
    ids = tokenizer.encode(whole.removesuffix("\n"), add_special_tokens=False)
    return torch.tensor([ids]), torch.tensor([[-100] * start + ids[start:]])


def mean_nll(model, tokenizer, rows):
    total, count = 0, 0
    for row in rows:
        ids, labels = labelled(tokenizer, row)
        logits = model(input_ids=ids).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")
        count += (labels != -100).sum()
    return total / count


def saved_loss(folder, rows, tokenizer_folder=None):
    adapted = Path(folder, "adapter_config.json").exists()
    loader = AutoPeftModelForCausalLM if adapted else AutoModelForCausalLM
    model = loader.from_pretrained(str(folder), dtype=torch.float32)
    with torch.no_grad():
        return mean_nll(model.eval(), AutoTokenizer.from_pretrained(tokenizer_folder or folder), rows).item()


def greedy_answer(model, tokenizer, row, max_new_tokens):
    """Generates one token at a time, with no cache, batch or padding."""
    ids, labels = labelled(tokenizer, row)
    prompt = sequence = ids[labels == -100].tolist()
    while len(sequence) < len(prompt) + max_new_tokens:
        token = model(input_ids=torch.tensor([sequence])).logits[0, -1].argmax().item()
        if token in (tokenizer.eos_token_id, ids[0, -1].item()):
            break
        sequence = [*sequence, token]
    return tokenizer.decode(sequence[len(prompt) :])


def _start(folder, lora):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))
    return model.eval()  # no dropout


def model_at(folder, weights, lora):
    """Loads the model with the saved `weights`, or else with its initial ones."""
    model = _start(weights if weights and not lora else folder, lora)
    if weights and lora:
        set_peft_model_state_dict(model, load_file(weights / "adapter_model.safetensors"))
    return model


def gradients(folder, batch, weights, *, lora, clip):
    """Computes a batch's clipped gradients."""
    model = model_at(folder, weights, lora)
    mean_nll(model, AutoTokenizer.from_pretrained(folder), batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def train(folder, batches, rates, held_out, *, lora, clip, weight_decay):
    """Returns each step's loss, gradient norm and held-out loss."""
    model, tokenizer = _start(folder, lora), AutoTokenizer.from_pretrained(folder)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": [p], "weight_decay": weight_decay if p.ndim > 1 else 0} for p in trained.values()]
    optimizer = torch.optim.AdamW(groups)
    history = []
    for batch, rate in zip(batches, rates, strict=True):
        loss = mean_nll(model, tokenizer, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), clip)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            eval_loss = mean_nll(model, tokenizer, held_out).item()
        history.append({"loss": loss.item(), "grad_norm": norm.item(), "eval_loss": eval_loss})
    return history


def perplexity(name, texts, length=None):
    """Returns the perplexity of the texts, each with its end-of-text token, and the number of targets."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, total, count = AutoTokenizer.from_pretrained(name), 0.0, 0
    for text in texts:
        ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id][:length]])
        with torch.no_grad():
            total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    return math.exp(total / count), count


if __name__ == "__main__":
    print(saved_loss(sys.argv[1], [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]))
