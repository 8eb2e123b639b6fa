"""Generates in batches."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

BATCH_TOKENS = 8192  # of a batch's KV cache, outside training
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


def plan_batches(
    config: PreTrainedConfig,
    prompts: list[list[int]],
    max_new_tokens: int,
    token_budget: int,
    with_images: Collection[int] = (),
) -> list[tuple[list[int], int]]:
    """Lists each batch's indexes, and the new tokens that the model's context has room for.

    No completion depends on its batch, and each KV cache fits the budget.
    """
    text_config = config.get_text_config()
    context = getattr(text_config, "max_position_embeddings", None) or 0
    # These rotary embeddings change with the longest sequence in the batch.
    same_length_only = re.search("longrope|dynamic", str(getattr(text_config, "rope_parameters", "")))
    groups: dict[tuple[int, int, bool], list[list[int]]] = defaultdict(list)
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        length = len(prompts[index])
        room = max(1, min(max_new_tokens, context - length)) if context > 0 else max_new_tokens
        batches = groups[room, length if same_length_only else 0, index in with_images]
        if not batches or (len(batches[-1]) + 1) * (length + room) > token_budget:
            batches.append([])
        batches[-1].append(index)
    return [(batch, room) for (room, *_), batches in groups.items() for batch in batches]


def generate(
    model: PreTrainedModel,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    device: torch.device,
    image_inputs: Callable[[torch.Tensor], dict[str, torch.Tensor]] | None = None,
    **options: Any,
) -> list[list[int]]:
    """Decodes one batch greedily, whatever the model's defaults. A completion keeps its stop token.

    `image_inputs` makes the model's other inputs from the padded ids.
    """
    width = max(map(len, prompts))
    ids = torch.tensor([[stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=max_new_tokens,
        num_return_sequences=1,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        use_cache=True,
        **GREEDY,
        **(image_inputs(ids) if image_inputs else {}),
        **options,
    )
    return [_through_stop(row, stop_ids) for row in output[:, width:].tolist()]


def _through_stop(ids: list[int], stop_ids: list[int]) -> list[int]:
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in stop_ids), None)]
