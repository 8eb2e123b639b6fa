"""What a vision encoder adds to a trial's cost."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.checking.scan import Scan
from workers.model.parts import modules_of


@dataclass(frozen=True)
class Tower:
    """For an average image."""

    patches: float = 0
    weights: int = 0
    width: int = 0
    layers: int = 0
    neighbours: float = 0  # that a patch attends to
    is_trained: bool = False

    @classmethod
    def of(cls, network: Any, scan: Scan) -> "Tower":
        config = getattr(network.config, "vision_config", None)
        if not (scan.viewer and scan.pictured and config):
            return cls()
        rows = [(torch.from_numpy(one.ids)[None], [one.images]) for one in scan.pictured]
        values = sum(scan.viewer.inputs(*row, torch.float32)["pixel_values"].numel() for row in rows)
        side = getattr(config, "patch_size", 16)
        patches = values / (3 * side**2 * getattr(config, "temporal_patch_size", 1))
        patches /= sum(len(one.images) for one in scan.pictured)
        modules = modules_of(network, "encoder").values()
        weights = [one for module in modules for one in module.parameters(recurse=False)]
        tile = getattr(config, "window_size", None) or getattr(config, "image_size", math.inf)
        return cls(
            patches,
            sum(one.numel() for one in weights),
            getattr(config, "hidden_size", 0),
            getattr(config, "num_hidden_layers", None) or getattr(config, "depth", 0),
            min(patches, (tile / side) ** 2),
            any(one.requires_grad for one in weights),
        )

    def operations(self, training: bool) -> float:
        forward = self.patches * (2 * self.weights + 4 * self.width * self.layers * self.neighbours)
        return forward * (3 if training and self.is_trained else 1)

    def bytes_for(self, images: int, dtype: torch.dtype) -> int:
        """A frozen encoder keeps one layer's activations at a time."""
        layers = self.layers if self.is_trained else 1
        return int(images * self.patches * 24 * self.width * dtype.itemsize * layers)
