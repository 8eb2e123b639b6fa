"""A vision-language model's own processor: the tokens that stand for images, and the tensors behind them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from workers.data.example import BadRow, ImageFile, TokenSequence
from workers.data.images.decode import decode, image_bytes
from workers.errors import InputError, first_line

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class ImageProcessor:
    def __init__(self, processor: Any) -> None:
        self.processor, self.marker = processor, str(processor.image_token)
        # Gemma's marker only opens an image, and its tokenizer names the token that holds the features.
        self.filler = str(getattr(processor.tokenizer, "image_token", None) or self.marker)
        self.filler_id: int = processor.tokenizer.convert_tokens_to_ids(self.filler)

    def ids(self, text: str, pictures: list[Image.Image]) -> list[int]:
        """With each marker expanded for its image."""
        try:
            return list(self._process([text], [pictures])["input_ids"][0])
        except ValueError as error:
            cause = f"the model's processor refuses the row's images ({first_line(error)})"
            raise BadRow("image", cause, "Replace them") from None

    def inputs(
        self, ids: "Tensor", images: Sequence[Sequence[ImageFile]], dtype: "torch.dtype"
    ) -> dict[str, "Tensor"]:
        """What the model takes beside these rows of ids. Only here are a batch's images decoded."""
        import torch

        pictures = [[decode(image.read()) for image in row] for row in images]
        made = self._process([self.marker * len(row) for row in images], pictures)
        own_ids, inputs = np.concatenate(made.pop("input_ids")), {}
        made.pop("attention_mask", None)
        for name, value in made.items():
            if not name.endswith("token_type_ids"):
                tensor = torch.as_tensor(value)
                inputs[name] = tensor.to(ids.device, dtype if tensor.is_floating_point() else None)
            elif len(marked := np.unique(own_ids[np.concatenate(value) != 0])):
                inputs[name] = torch.isin(ids, torch.from_numpy(marked).to(ids.device)).long()
        return inputs

    def seeing(
        self, images: Sequence[Sequence[ImageFile]], dtype: "torch.dtype"
    ) -> Callable[["Tensor", list[int]], dict[str, "Tensor"]]:
        """The `see` of `generate`, for prompts with these images."""
        return lambda ids, rows: self.inputs(ids, [images[row] for row in rows], dtype)

    @cached_property
    def sample(self) -> TokenSequence:
        """A made-up image and one target, for a probe and for a rank that must keep in step."""
        picture = Image.radial_gradient("L").resize((64, 64)).convert("RGB")
        ids = self.ids(self.marker, [picture]) + self.processor.tokenizer.encode(
            "a", add_special_tokens=False
        )
        weights = [0.0] * (len(ids) - 1) + [1.0]
        return TokenSequence.of(ids, weights, images=(ImageFile("sample", image_bytes(picture)),))

    def check(self) -> None:
        """That `inputs` gives what the processor gives for a whole text. No architecture is trusted."""
        import torch

        (image,) = self.sample.images
        own = self._process([f"Look: {self.marker} What is it?"], [[decode(image.read())]])
        ours = self.inputs(torch.tensor(own["input_ids"]), [[image]], torch.float32)
        for name, tensor in ours.items():
            if not torch.equal(tensor, torch.as_tensor(own[name]).to(tensor.dtype)):
                raise InputError(
                    f"model.name: its processor's {name} follows the text as well as the images, which is "
                    "not supported. Name a model that takes images among its tokens, such as SmolVLM."
                )

    def _process(self, texts: list[str], pictures: list[list[Image.Image]]) -> dict[str, Any]:
        """Only the images' values are tensors, so that texts need no padding."""
        options = {"text_kwargs": {"add_special_tokens": False}, "images_kwargs": {"return_tensors": "pt"}}
        return dict(self.processor(text=texts, images=pictures, **options))
