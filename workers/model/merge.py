"""Folds an adapter into its base, so that the result is saved and loaded as it computes."""

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel


def merge_adapter(adapted: PeftModel) -> PreTrainedModel:
    """Merges in place, and unties the head in the config if training has parted it from the embeddings."""
    embeddings, head = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if isinstance(embeddings, LoraLayer) or isinstance(head, LoraLayer):
        layer = head.get_base_layer() if isinstance(head, LoraLayer) else head
        layer.weight = nn.Parameter(layer.weight.detach().clone())  # or one's update would reach both
    model = adapted.merge_and_unload()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not torch.equal(embeddings.weight, head.weight):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    return model
