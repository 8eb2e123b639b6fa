"""A stepper in the caller's own process, for scoring and timing a model outside a run."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from workers.engine.replicated import ReplicatedEngine
from workers.errors import InputError
from workers.memory import choose_fit, extents, set_recomputing
from workers.model.attention import use_tree_attention
from workers.model.files import load_vocabulary
from workers.model.load import choose_dtype
from workers.model.probe import choose_route
from workers.model.viewer import Viewer
from workers.model.weights import Base
from workers.ranks import Ranks
from workers.spec import Compute, Spec
from workers.step import Stepper


class _OneProcess:
    """Takes the place of an `Accelerator`, whose state is global and may be the caller's."""

    num_processes, process_index = 1, 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_grad_norm_(self, parameters: Iterable[nn.Parameter], most: float) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, most)


def own_device(compute: Compute) -> torch.device:
    if compute.device == "gpu" and not torch.cuda.is_available():
        raise InputError("compute.device is gpu, but this machine has none. Set it to auto.")
    return torch.device("cuda" if compute.device != "cpu" and torch.cuda.is_available() else "cpu")


def lone_stepper(spec: Spec, longest: int, viewer: Viewer | None) -> Stepper:
    """With the model that a trial of this spec would start from. `viewer` made its rows' image tokens."""
    device = own_device(spec.compute)
    dtype, ranks = choose_dtype(spec.model, device), Ranks(_OneProcess(device), 1)
    network = Base(spec, dtype, device).lend(spec, load_vocabulary(spec.model), None)
    longest, largest = extents(spec, longest, network.config)
    fit = choose_fit(network, spec.compute, dtype, ranks, largest)
    set_recomputing(network, fit.recompute)
    engine = ReplicatedEngine(ranks, network, spec.train, dtype, None)
    route, _ = choose_route(engine, spec.compute.packing, longest)
    use_tree_attention(network, route.packing == "tree")
    return Stepper(engine, route, fit, lambda _: None, viewer)
