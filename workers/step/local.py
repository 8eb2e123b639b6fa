"""A `StepRunner` for a model that the caller has loaded, to compute logprobs in its own process."""

import torch
from transformers import PreTrainedModel

from workers.contract.protocol import MicroBatchLimits
from workers.data.images.processor import ImageProcessor
from workers.engine.ddp import DDPEngine
from workers.engine.ranks import one_process
from workers.model.devices import without_cudnn_attention
from workers.model.pretrained import context_length
from workers.sections import Data, Train
from workers.step.memory import TARGET_TOKENS
from workers.step.probe import choose_forward_config
from workers.step.runner import StepRunner

_MAX_TOKENS = 2**14  # in a micro-batch. The runner lowers it after running out of memory.


@without_cudnn_attention
def scoring_runner(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, processor: ImageProcessor | None = None
) -> StepRunner:
    engine = DDPEngine(one_process(device), model, Train(), dtype, None)
    longest = context_length(model.config) or Data.model_fields["max_length"].default
    config, _ = choose_forward_config(engine, "auto", longest)
    limits = MicroBatchLimits(TARGET_TOKENS[device.type], _MAX_TOKENS, 0, 0)
    return StepRunner(engine, config, limits, lambda _: None, processor)
