"""Samples tokens so that a completion depends on its own seed, and not on the batch that it is in."""

import torch
from torch import Tensor


class SeededSampler:
    """A logits processor whose largest output is a sample: the Gumbel-max trick.

    Rounding changes a sample only where two noisy logits all but tie. With a cumulative sum, the rounding of
    a whole vocabulary would add up.
    """

    def __init__(self, seeds: list[int], temperature: float, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, _ids: Tensor, logits: Tensor) -> Tensor:
        uniform = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
        for row, generator in zip(uniform, self._generators, strict=True):
            row.uniform_(generator=generator)
        return logits / self._temperature - uniform.log_().neg_().log_()
