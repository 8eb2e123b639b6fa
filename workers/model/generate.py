"""Greedy answers to prompts that are already tokens."""

from typing import Any

import torch


def generate(
    network: Any, prompts: list[list[int]], stop_ids: list[int], max_new_tokens: int, device: torch.device
) -> list[list[int]]:
    """Each answer without its stop token. The model's own sampling defaults are ignored."""
    width = max(len(prompt) for prompt in prompts)
    ids = [[stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = network.generate(
        input_ids=torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        use_cache=True,
    )
    answers = output[:, width:].tolist()
    return [row[: next((i for i, token in enumerate(row) if token in stop_ids), None)] for row in answers]
