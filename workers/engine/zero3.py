"""DeepSpeed ZeRO-3: weights, too, are partitioned over the ranks, from the moment that they load."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from workers.engine.base import OptimizerState
from workers.engine.optimizers import MOMENTS
from workers.engine.zero import ZeroEngine
from workers.errors import RunError

_tie_weights = PreTrainedModel.tie_weights


class Zero3Engine(ZeroEngine):
    partitions_weights = True
    stage = 3

    @classmethod
    @contextmanager
    def loading(cls, accelerator: Any, trains_base: bool) -> Iterator[None]:
        config = copy.deepcopy(accelerator.state.deepspeed_plugin.deepspeed_config)
        if trains_base:  # its weights load in fp32, to become the master weights
            config |= {"bf16": {"enabled": False}, "fp16": {"enabled": False}}
        _held = HfDeepSpeedConfig(config)  # transformers keeps a weak reference
        try:
            with mock.patch.object(PreTrainedModel, "tie_weights", _tie_whole_weights):
                yield
        finally:
            unset_hf_deepspeed_config()

    def _start(self, state: OptimizerState | None, fp16_scale: float) -> None:
        from deepspeed.runtime.zero import register_external_parameter
        from deepspeed.utils import safe_set_local_fp32_param

        # Only vectors stay whole on every rank.
        hidden_size = getattr(self.logprob_model.text_config, "hidden_size", 0)
        self._config["zero_optimization"]["stage3_param_persistence_threshold"] = hidden_size

        # DeepSpeed derives its fp32 master weights from the half-precision ones, which loses digits.
        exact = {
            parameter: parameter.ds_tensor.to("cpu", copy=True)
            if hasattr(parameter, "ds_tensor")
            else self._own_part(parameter.data)
            for parameter in self.trainable.values()
        }
        for parameter in exact:  # DeepSpeed casts nothing in a model that is partitioned
            for tensor in (parameter, getattr(parameter, "ds_tensor", parameter)):
                tensor.data = tensor.data.to(self.dtype)
        for buffer in self.logprob_model.buffers():  # nor does it move anything
            buffer.data = buffer.data.to(self.device)
        self._prepare(fp16_scale)
        if not all(hasattr(parameter, "ds_tensor") for parameter in self.logprob_model.parameters()):
            raise RunError("DeepSpeed did not partition the model.")
        for module, parameter in _read_without_a_call(self.logprob_model):
            register_external_parameter(module, parameter)
        for parameter, part in exact.items():
            safe_set_local_fp32_param(parameter, part)
        if state:
            self._restore(state)

    def _restore(self, state: OptimizerState) -> None:
        from deepspeed.utils import safe_set_local_optimizer_state

        self._make_room_for_moments(self._engine.optimizer.fp32_partitioned_groups_flat, state.steps)
        for name, parameter in self.trainable.items():
            for moment in MOMENTS:
                part = self._own_part(state.moments[f"{name}.{moment}"])
                safe_set_local_optimizer_state(parameter, part, moment)

    def _own_part(self, whole: Tensor) -> Tensor:
        """DeepSpeed's `safe_set_full_*` fail on sizes that the worker count does not divide."""
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.ranks.count))
        return padded.chunk(self.ranks.count)[self.ranks.rank].clone()

    def _held(self) -> list[Tensor]:
        self._engine.empty_partition_cache()  # or a weight that is still gathered would stay as it is
        return [getattr(parameter, "ds_tensor", parameter).data for parameter in self.trainable.values()]

    def close(self) -> None:
        self._engine.empty_partition_cache()
        super().close()


def _read_without_a_call(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Weights that a module takes from another, which DeepSpeed would not gather for it."""
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):  # a mixer, as in Mamba
            yield from ((module, p) for child in module.children() for p in child.parameters(recurse=False))
        elif isinstance(module, lora.Linear):
            for dora in module.lora_magnitude_vector.values():
                yield from ((dora, p) for p in (*module.base_layer.parameters(), *module.lora_A.parameters()))


def _tie_whole_weights(model: PreTrainedModel, missing_keys: set[str] | None = None, **options: Any) -> None:
    """transformers ties a saved head only if it equals the embeddings, and partitioned ones always do."""
    from deepspeed.runtime.zero import GatheredParameters

    pairs = model.all_tied_weights_keys.items() if missing_keys is not None else []
    saved = sorted({name for pair in pairs if not set(pair) & (missing_keys or set()) for name in pair})
    with GatheredParameters([model.get_parameter(name) for name in saved]):
        _tie_weights(model, missing_keys, **options)
