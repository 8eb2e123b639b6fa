"""What a loaded model computes, so that an export can be compared with its source."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from workers.data.example import Example, ImageFile
from workers.data.images.processor import ImageProcessor
from workers.model.processors import open_processor

PROBE_TEXT = "Do these files give the same logits? 1, 2, 3: naïve café."


class Probe:
    """Its input has any tokens that were trained, and an image if the model takes one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, image_processor: ImageProcessor | None) -> None:
        added = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get("trained_tokens", []))
        self._image_processor = image_processor
        self._ids = [*added[:32], *tokenizer.encode(PROBE_TEXT, add_special_tokens=False)]

    def as_saved(self, folder: Path, model: PreTrainedModel, settings: dict[str, Any]) -> "Probe":
        """With the processor that is in the folder."""
        probe = copy.copy(self)
        if self._image_processor:
            trusted = settings["trust_remote_code"]
            probe._image_processor = ImageProcessor(
                open_processor(str(folder), type(model.config), None, trusted)
            )
        return probe

    def logits(self, model: PreTrainedModel) -> Tensor:
        if not self._image_processor:
            return self._logits(model, self._ids, ())
        sample = self._image_processor.sample
        return self._logits(model, sample.ids.tolist() + self._ids, sample.images)[-len(self._ids) :]

    def loss(self, model: PreTrainedModel, rows: list[Example]) -> float | None:
        total, count = 0.0, 0
        for row in (sequence for example in rows for sequence in example.sequences):
            trained = row.weights[1:] > 0
            logits = self._logits(model, row.ids.tolist(), row.images)[:-1][torch.from_numpy(trained)].cpu()
            targets = torch.from_numpy(row.ids[1:][trained]).long()
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            count += len(targets)
        return total / count if count else None

    @torch.no_grad()
    def _logits(self, model: PreTrainedModel, ids: list[int], images: tuple[ImageFile, ...]) -> Tensor:
        tokens = torch.tensor([ids], device=model.device)
        seen = (
            self._image_processor.inputs(tokens, [images], model.dtype)
            if self._image_processor and images
            else {}
        )
        logits: Tensor = model(input_ids=tokens, use_cache=False, **seen).logits
        return logits[0].float()
