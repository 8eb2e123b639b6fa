"""bitsandbytes' AdamW, whose moments take a byte each, fitted to a worker that serves many trials."""

from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit
from torch import Tensor, nn


class EightBitAdamW(AdamW8bit):  # type: ignore[misc]
    def __init__(
        self,
        model: nn.Module,
        groups: list[dict[str, Any]],
        lr: float,
        betas: tuple[float, float],
        paged: bool,
    ) -> None:
        super().__init__(groups, lr, betas, is_paged=paged)
        self._cpu_paged_warned = True  # a CPU has nowhere to page to, and the result is the same
        self._embeddings = {id(one.weight) for one in model.modules() if isinstance(one, nn.Embedding)}
        self._spare: list[Tensor] = list(self.page_mng.paged_tensors) if paged else []

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        """An embedding's rare tokens would lose their moments among the common ones' in a block."""
        config: dict[str, Any] = super().get_config(gindex, pindex, group)
        exact = id(self.param_groups[gindex]["params"][pindex]) in self._embeddings
        return config | {"optim_bits": 32} if exact else config

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """bitsandbytes never frees paged memory, so an earlier trial's is used again."""
        for index, spare in enumerate(self._spare):
            if (spare.shape, spare.dtype) == (p.shape, dtype):
                return self._spare.pop(index).zero_()
        buffer: Tensor = super().get_state_buffer(p, dtype)
        return buffer

    def state_at(self, parameter: nn.Parameter, steps: int) -> dict[str, Any]:
        """A parameter's state, with empty moments for a checkpoint to fill."""
        for gindex, group in enumerate(self.param_groups):
            for pindex, member in enumerate(group["params"]):
                if member is parameter:
                    self.init_state(group, parameter, gindex, pindex)
        state: dict[str, Any] = self.state[parameter]
        state["step"] = steps
        return state
