"""Joins a vision encoder and a language model with a new connector, as a standard LLaVA model."""

from typing import Any

import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModel,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from workers.errors import InputError, first_line, lacks_memory
from workers.model.embeddings import resize_embeddings
from workers.model.from_scratch import silence_dropout
from workers.model.pretrained import load_config, loading
from workers.model.special_tokens import IMAGE_TOKEN, Vocabulary
from workers.sections import Model

_KEY = "vision.encoder"


class Joining:
    """All but `join` needs no weights."""

    def __init__(self, model_spec: Model, encoder: str) -> None:
        self._model_spec, self._encoder = model_spec, encoder
        if hasattr(load_config(model_spec), "vision_config"):
            raise InputError(f"{_KEY}: {model_spec.name} has an encoder already. Remove the key.")
        with loading(_KEY, encoder):
            whole = AutoConfig.from_pretrained(encoder, trust_remote_code=False)
            self._images = AutoImageProcessor.from_pretrained(encoder, trust_remote_code=False)
        self._tower = getattr(whole, "vision_config", whole)  # CLIP and SigLIP come with a text half
        if not model_spec.dropout:
            silence_dropout(self._tower)
        self._patches, self._extra = self._count_features()
        self._strategy = "default" if self._extra else "full"  # the first leaves out the class token

    def processor(self, tokenizer: PreTrainedTokenizerBase) -> Any:
        return LlavaProcessor(
            self._images,
            tokenizer,
            patch_size=self._tower.patch_size,
            vision_feature_select_strategy=self._strategy,
            image_token=IMAGE_TOKEN,
            num_additional_image_tokens=self._extra,
        )

    def outline(self, language: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Any:
        """With no weights. `language` gains a row for the image token, if it has none to spare."""
        image = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
        resize_embeddings(language, Vocabulary(len(tokenizer), (image,)))
        config = LlavaConfig(
            vision_config=self._tower,
            text_config=language.config,
            image_token_index=image,
            image_seq_length=self._patches + max(0, self._extra - 1),
            vision_feature_select_strategy=self._strategy,
            vision_feature_layer=-2 if self._tower.num_hidden_layers > 1 else -1,
        )
        with torch.device("meta"):
            return LlavaForConditionalGeneration(config)

    def join(self, language: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Any:
        """The connector is drawn from PyTorch's global seed."""
        model = self.outline(language, tokenizer)
        with loading(_KEY, self._encoder):
            tower, report = AutoModel.from_pretrained(
                self._encoder, config=self._tower, dtype=language.dtype, output_loading_info=True
            )
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise InputError(f"{_KEY}: {self._encoder} has no weights for {missing[0]}. Name a whole one.")
        inner, config = model.model, model.config
        inner.vision_tower, config.vision_config = tower, tower.config
        inner.language_model, config.text_config = language.base_model, language.config
        inner.multi_modal_projector = LlavaMultiModalProjector(config).to(language.dtype)
        model.lm_head, model.generation_config = (
            language.get_output_embeddings(),
            language.generation_config,
        )
        self._check_language(model.eval(), language)
        return model

    def _check_language(self, model: PreTrainedModel, language: PreTrainedModel) -> None:
        ids = torch.arange(4)[None]
        with torch.no_grad():
            ours, own = (one(input_ids=ids, use_cache=False).logits for one in (model, language))
        if model.lm_head.bias is not None or not torch.allclose(ours, own):
            raise InputError(
                f"model.name: {self._model_spec.name} shifts, scales or caps its logits, which a LLaVA model "
                "would not. Name another language model, such as a Llama or a Qwen."
            )

    def _count_features(self) -> tuple[int, int]:
        """For one image: those of its patches, and the others."""
        try:
            wide, tall = (
                self._images(Image.new("RGB", size), return_tensors="pt")["pixel_values"]
                for size in ((96, 64), (64, 96))
            )
            if wide.shape != tall.shape:
                raise ValueError("its images have no fixed size")
            patches = (wide.shape[2] // self._tower.patch_size) * (wide.shape[3] // self._tower.patch_size)
            with torch.device("meta"):
                _, count, width = AutoModel.from_config(self._tower)(wide.to("meta")).last_hidden_state.shape
            if count < patches or width != self._tower.hidden_size:
                raise ValueError("it merges patches")
        except Exception as error:
            if lacks_memory(error):
                raise
            raise InputError(
                f"{_KEY}: {self._encoder} gives no feature for each patch ({first_line(error)}). "
                "Name a vision transformer, such as SigLIP, CLIP or DINOv2."
            ) from None
        return patches, count - patches
