"""The inputs on which an export must compute what its source does."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from workers.data.example import Example, ImageFile
from workers.data.images.processor import ImageProcessor
from workers.errors import RunError
from workers.model.special_tokens import get_trained_tokens

PROBE_TEXT = "Do these files give the same logits? 1, 2, 3: naïve café."
_TOLERANCE = 1e-4  # of the largest logit


class ExportProbe:
    """Runs models on a fixed input, which has any tokens that were trained, and an image if they take one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, image_processor: ImageProcessor | None) -> None:
        added = tokenizer.convert_tokens_to_ids(get_trained_tokens(tokenizer))
        self.image_processor = image_processor
        self._ids = [*added[:32], *tokenizer.encode(PROBE_TEXT, add_special_tokens=False)]

    def logits(self, model: PreTrainedModel) -> Tensor:
        if not self.image_processor:
            return self._logits(model, self._ids, ())
        dummy = self.image_processor.dummy_sequence
        return self._logits(model, dummy.ids.tolist() + self._ids, dummy.images)[-len(self._ids) :]

    def compare(self, model: PreTrainedModel, expected: Tensor, step: str) -> float:
        """Returns the largest difference of a logit, and raises if `step` has changed the model."""
        difference = (self.logits(model) - expected).abs().max().item()
        if not difference <= _TOLERANCE * expected.abs().max().item():
            raise RunError(
                f"After {step}, the logits are off by {difference:.2g}, so nothing was exported. "
                "The run's own weights are as they were."
            )
        return difference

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
        tokens, processor = torch.tensor([ids], device=model.device), self.image_processor
        image_inputs = processor.inputs(tokens, [images], model.dtype) if processor and images else {}
        logits: Tensor = model(input_ids=tokens, use_cache=False, **image_inputs).logits
        return logits[0].float()
