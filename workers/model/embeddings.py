"""Makes room in a model for new tokens, and names the rows of theirs that an adapter trains."""

from typing import Any

import torch

from workers.errors import InputError
from workers.model.markers import Vocabulary
from workers.spec import Lora, Spec


def make_room(network: Any, vocabulary: Vocabulary) -> None:
    """A new token starts as the mean of the others. A new stop token starts as the old one."""
    rows = _rows(network)
    if grows := _grows(network, vocabulary):
        network.resize_token_embeddings(vocabulary.size, mean_resizing=False)
    if vocabulary.stop and network.generation_config:
        stops = network.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        network.generation_config.eos_token_id = sorted({*vocabulary.stop, *stops})
    fresh = sorted({*vocabulary.new, *range(rows, _rows(network))})
    if not fresh or network.device.type == "meta":
        return
    head = network.get_output_embeddings()
    with torch.no_grad():
        for weight in {network.get_input_embeddings().weight, head.weight}:
            weight[fresh] = weight[: fresh[0]].mean(0)
            if vocabulary.stop and vocabulary.stop[0] in fresh:
                weight[vocabulary.stop[0]] = weight[vocabulary.stop[1]]
        # No adapter holds the bias, so it is as transformers will make it again.
        if grows and head.bias is not None:
            head.bias[rows:] = head.bias[:rows].mean()


def trained_rows(network: Any, lora: Lora, vocabulary: Vocabulary) -> dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices`. A layer in `modules_to_save` is trained whole instead."""
    if not vocabulary.trained:
        return None
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    names = [next(name for name, module in network.named_modules() if module is layer) for layer in layers]
    left = [name for name in names if not any(f".{one}." in f".{name}." for one in lora.modules_to_save)]
    if len(left) == 1 and getattr(network.config, "tie_word_embeddings", False):
        raise InputError(
            f"lora.modules_to_save lacks {left[0].rpartition('.')[2]}, which is tied to a layer that it has "
            "and must learn the new special tokens too. Name both, or neither."
        )
    return {name: list(vocabulary.trained) for name in left} or None


def check_trainable(network: Any, spec: Spec, vocabulary: Vocabulary) -> None:
    if vocabulary.trained and spec.modes["language"] == "frozen" and not spec.model.adapter:
        raise InputError(
            "vision.train.language is frozen, so new special tokens cannot be trained. Remove "
            "model.special_tokens, and use a template that adds none, such as zephyr."
        )
    partly = spec.lora and trained_rows(network, spec.lora, vocabulary)
    changes = not spec.is_new and (vocabulary.new or _grows(network, vocabulary))
    if spec.compute.strategy == "zero3" and (partly or changes):
        raise InputError(
            "compute.strategy: zero3 partitions the embeddings, so special tokens cannot be trained in them. "
            "Set it to zero2, or use a template that adds none, such as zephyr."
        )


def _grows(network: Any, vocabulary: Vocabulary) -> bool:
    return max(vocabulary.trained, default=0) >= _rows(network)


def _rows(network: Any) -> int:
    return int(network.config.get_text_config().vocab_size)
