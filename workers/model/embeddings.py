"""Resizes a model's embeddings for new special tokens, and picks the rows that an adapter trains."""

import torch
from transformers import PreTrainedModel

from workers.errors import InputError
from workers.model.special_tokens import Vocabulary
from workers.sections import Lora
from workers.spec import Spec


def resize_embeddings(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    """Initializes each new token to the mean embedding, and a new stop token to the old stop token's."""
    old_size = _vocab_size(model)
    if grows := _grows(model, vocabulary):
        model.resize_token_embeddings(vocabulary.size, mean_resizing=False)
    if vocabulary.stop and model.generation_config:
        stops = model.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        model.generation_config.eos_token_id = sorted({*vocabulary.stop, *stops})
    new_ids = sorted({*vocabulary.new, *range(old_size, _vocab_size(model))})
    if not new_ids or model.device.type == "meta":
        return
    head = model.get_output_embeddings()
    with torch.no_grad():
        for weight in {model.get_input_embeddings().weight, head.weight}:
            weight[new_ids] = weight[: new_ids[0]].mean(0)
            if vocabulary.stop and vocabulary.stop[0] in new_ids:
                weight[vocabulary.stop[0]] = weight[vocabulary.stop[1]]
        # No adapter saves the bias, so it gets the value that transformers gives it when the adapter loads.
        if grows and head.bias is not None:
            head.bias[old_size:] = head.bias[:old_size].mean()


def trainable_token_indices(
    model: PreTrainedModel, lora: Lora, vocabulary: Vocabulary
) -> dict[str, list[int]] | None:
    """The value of this `LoraConfig` option. It omits a layer in `modules_to_save`, which trains in full."""
    if not vocabulary.trained:
        return None
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [next(name for name, module in model.named_modules() if module is layer) for layer in layers]
    saved = lora.modules_to_save
    by_row = [name for name in names if not any(f".{module}." in f".{name}." for module in saved)]
    if len(by_row) == 1 and getattr(model.config, "tie_word_embeddings", False):
        raise InputError(
            f"lora.modules_to_save lacks {by_row[0].rpartition('.')[2]}, which is tied to a layer that it "
            "has and must learn the new special tokens too. Name both, or neither."
        )
    return {name: list(vocabulary.trained) for name in by_row} or None


def check_tokens_trainable(model: PreTrainedModel, spec: Spec, vocabulary: Vocabulary) -> None:
    if vocabulary.trained and spec.modes["language"] == "frozen" and not spec.model.adapter:
        raise InputError(
            "vision.train.language is frozen, so new special tokens cannot be trained. Remove "
            "model.special_tokens, and use a template that adds none, such as zephyr."
        )
    trains_rows = spec.lora is not None and bool(trainable_token_indices(model, spec.lora, vocabulary))
    adds_rows = not spec.has_random_weights and (bool(vocabulary.new) or _grows(model, vocabulary))
    if spec.compute.strategy == "zero3" and (trains_rows or adds_rows):
        raise InputError(
            "compute.strategy: zero3 partitions the embeddings, so special tokens cannot be trained in them. "
            "Set it to zero2, or use a template that adds none, such as zephyr."
        )


def _grows(model: PreTrainedModel, vocabulary: Vocabulary) -> bool:
    return max(vocabulary.trained, default=0) >= _vocab_size(model)


def _vocab_size(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)
