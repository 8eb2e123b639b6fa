"""Makes room in a model for new tokens, and names the rows of theirs that an adapter trains."""

import torch
from transformers import PreTrainedModel

from workers.errors import InputError
from workers.model.special_tokens import Vocabulary
from workers.sections import Lora
from workers.spec import Spec


def resize_embeddings(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    """A new token starts as the mean of the others. A new stop token starts as the old one."""
    rows = _rows(model)
    if grows := _grows(model, vocabulary):
        model.resize_token_embeddings(vocabulary.size, mean_resizing=False)
    if vocabulary.stop and model.generation_config:
        stops = model.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        model.generation_config.eos_token_id = sorted({*vocabulary.stop, *stops})
    fresh = sorted({*vocabulary.new, *range(rows, _rows(model))})
    if not fresh or model.device.type == "meta":
        return
    head = model.get_output_embeddings()
    with torch.no_grad():
        for weight in {model.get_input_embeddings().weight, head.weight}:
            weight[fresh] = weight[: fresh[0]].mean(0)
            if vocabulary.stop and vocabulary.stop[0] in fresh:
                weight[vocabulary.stop[0]] = weight[vocabulary.stop[1]]
        # No adapter holds the bias, so it is as transformers will make it again.
        if grows and head.bias is not None:
            head.bias[rows:] = head.bias[:rows].mean()


def trained_rows(model: PreTrainedModel, lora: Lora, vocabulary: Vocabulary) -> dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices`. A layer in `modules_to_save` is trained whole instead."""
    if not vocabulary.trained:
        return None
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [next(name for name, module in model.named_modules() if module is layer) for layer in layers]
    left = [name for name in names if not any(f".{one}." in f".{name}." for one in lora.modules_to_save)]
    if len(left) == 1 and getattr(model.config, "tie_word_embeddings", False):
        raise InputError(
            f"lora.modules_to_save lacks {left[0].rpartition('.')[2]}, which is tied to a layer that it has "
            "and must learn the new special tokens too. Name both, or neither."
        )
    return {name: list(vocabulary.trained) for name in left} or None


def check_trainable(model: PreTrainedModel, spec: Spec, vocabulary: Vocabulary) -> None:
    if vocabulary.trained and spec.modes["language"] == "frozen" and not spec.model.adapter:
        raise InputError(
            "vision.train.language is frozen, so new special tokens cannot be trained. Remove "
            "model.special_tokens, and use a template that adds none, such as zephyr."
        )
    partly = spec.lora and trained_rows(model, spec.lora, vocabulary)
    changes = not spec.is_new and (vocabulary.new or _grows(model, vocabulary))
    if spec.compute.strategy == "zero3" and (partly or changes):
        raise InputError(
            "compute.strategy: zero3 partitions the embeddings, so special tokens cannot be trained in them. "
            "Set it to zero2, or use a template that adds none, such as zephyr."
        )


def _grows(model: PreTrainedModel, vocabulary: Vocabulary) -> bool:
    return max(vocabulary.trained, default=0) >= _rows(model)


def _rows(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)
