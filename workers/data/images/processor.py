"""A vision-language model's own processor: the tokens that stand for images, and the tensors behind them."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from workers.data.example import BadRow, ImageFile, TokenSequence
from workers.data.images.decode import decode, image_bytes
from workers.errors import InputError, first_line

if TYPE_CHECKING:
    import torch
    from transformers import ProcessorMixin


class ImageProcessor:
    def __init__(self, processor: "ProcessorMixin") -> None:
        self.processor = processor
        self.placeholder = str(processor.image_token)  # what a chat template writes for an image
        # Gemma's placeholder only opens an image, and its tokenizer names the token that holds the features.
        self.image_token = str(getattr(processor.tokenizer, "image_token", None) or self.placeholder)
        self.image_token_id: int = processor.tokenizer.convert_tokens_to_ids(self.image_token)

    def ids(self, text: str, images: list[Image.Image]) -> list[int]:
        """Tokenizes a text, with each placeholder expanded for its image."""
        try:
            return list(self._process([text], [images])["input_ids"][0])
        except ValueError as error:
            cause = f"the model's processor refuses the row's images ({first_line(error)})"
            raise BadRow("image", cause, "Replace them") from None

    def inputs(
        self, ids: "torch.Tensor", images: Sequence[Sequence[ImageFile]], dtype: "torch.dtype"
    ) -> dict[str, "torch.Tensor"]:
        """Decodes each row's images, and returns what the model takes beside these `input_ids`."""
        import torch

        decoded = [[decode(image.read()) for image in row] for row in images]
        outputs = self._process([self.placeholder * len(row) for row in images], decoded)
        image_ids = np.concatenate(outputs.pop("input_ids"))
        outputs.pop("attention_mask", None)
        inputs = {}
        for name, value in outputs.items():
            if not name.endswith("token_type_ids"):
                tensor = torch.as_tensor(value)
                inputs[name] = tensor.to(ids.device, dtype if tensor.is_floating_point() else None)
            elif len(marked := np.unique(image_ids[np.concatenate(value) != 0])):
                inputs[name] = torch.isin(ids, torch.from_numpy(marked).to(ids.device)).long()
        return inputs

    @cached_property
    def dummy_sequence(self) -> TokenSequence:
        """A synthetic image and one target, for probes and filler micro-batches."""
        image = Image.radial_gradient("L").resize((64, 64)).convert("RGB")
        target = self.processor.tokenizer.encode("a", add_special_tokens=False)
        ids = self.ids(self.placeholder, [image]) + target
        weights = [0.0] * (len(ids) - 1) + [1.0]
        return TokenSequence.of(ids, weights, images=(ImageFile("sample", image_bytes(image)),))

    def check(self) -> None:
        """Raises unless `inputs`, which never sees the text, gives what the processor gives with the text."""
        import torch

        (image,) = self.dummy_sequence.images
        expected = self._process([f"Look: {self.placeholder} What is it?"], [[decode(image.read())]])
        found = self.inputs(torch.tensor(expected["input_ids"]), [[image]], torch.float32)
        for name, tensor in found.items():
            if not torch.equal(tensor, torch.as_tensor(expected[name]).to(tensor.dtype)):
                cause = f"its processor's {name} follows the text as well as the images"
                fix = "Name a model that takes images among its tokens, such as SmolVLM"
                raise InputError(f"model.name: {cause}, which is not supported. {fix}.")

    def _process(self, texts: list[str], images: list[list[Image.Image]]) -> dict[str, Any]:
        # Only the images' values are tensors, so that texts need no padding.
        options = {"text_kwargs": {"add_special_tokens": False}, "images_kwargs": {"return_tensors": "pt"}}
        return dict(self.processor(text=texts, images=images, **options))
