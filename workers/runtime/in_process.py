"""A `StepRunner` in the caller's own process, for scoring and timing a model outside a run."""

import torch

from workers.data.images.processor import ImageProcessor
from workers.engine.ddp import DDPEngine
from workers.engine.ranks import one_process
from workers.errors import InputError
from workers.model.devices import default_device, find_gpus, without_cudnn_attention
from workers.model.load import choose_dtype
from workers.model.pretrained import load_vocabulary
from workers.model.weights import BaseModelCache
from workers.sections import Compute
from workers.spec import Spec
from workers.step.checkpointing import set_activation_checkpointing
from workers.step.memory import length_bounds
from workers.step.memory_plan import Hardware, plan_memory
from workers.step.probe import choose_forward_config
from workers.step.runner import StepRunner


def local_device(compute: Compute) -> torch.device:
    device = torch.device("cpu") if compute.device == "cpu" else default_device()
    if compute.device == "gpu" and device.type == "cpu":
        if problem := find_gpus().problem:
            raise InputError(f"compute.device is gpu, but PyTorch cannot use the GPU: {problem}")
        raise InputError("compute.device is gpu, but this machine has none. Set it to auto.")
    return device


@without_cudnn_attention
def in_process_runner(spec: Spec, longest: int, image_processor: ImageProcessor | None) -> StepRunner:
    """Loads the model that a trial of this spec would start from, for sequences of up to `longest` tokens."""
    device = local_device(spec.compute)
    dtype = choose_dtype(spec.model, device)
    ranks = one_process(device)
    model = BaseModelCache(spec, dtype, device).attach_adapter(spec, load_vocabulary(spec.model), None)
    limits = plan_memory(model, spec, dtype, Hardware.of(ranks), longest).limits
    set_activation_checkpointing(model, limits.checkpointed_layers)
    longest, _ = length_bounds(spec, longest, model.config)
    engine = DDPEngine(ranks, model, spec.train, dtype, None)
    forward_config, _ = choose_forward_config(engine, spec.compute.packing, longest)
    return StepRunner(engine, forward_config, limits, lambda _: None, image_processor)
