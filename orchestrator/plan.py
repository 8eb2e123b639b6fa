"""From a spec to how many trials it has and where they run. Pure."""

import math
from dataclasses import dataclass

from workers.errors import InputError
from workers.spec import Compute, Sweep

DEFAULT_TRIALS = 16
_MOST_CPUS_PER_GPU = 4


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: int

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(max(0, self.cpus - other.cpus), max(0, self.gpus - other.gpus))

    def __mul__(self, times: int) -> "Resources":
        return Resources(self.cpus * times, self.gpus * times)


@dataclass(frozen=True)
class Shape:
    """What a group fixes when it starts. It can serve any job of the same shape."""

    workers: int
    per_worker: Resources
    strategy: str
    base: str | None  # DeepSpeed is set up once per process, for one model's precision
    offload: bool = False

    @property
    def total(self) -> Resources:
        return self.per_worker * self.workers


@dataclass(frozen=True)
class Placement:
    groups: int  # the most that the job can use
    shape: Shape

    def of(self, groups: int) -> str:
        each, count = self.shape.per_worker, self.shape.workers
        device = "a GPU" if each.gpus else counted(each.cpus, "CPU")
        workers = f"{counted(count, 'worker')} with {device}{' each' * (count > 1)}"
        return workers if groups == 1 else f"{groups} groups of {workers}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def trial_limit(sweep: Sweep) -> float:
    return sweep.trials or (math.inf if sweep.search == "grid" else DEFAULT_TRIALS)


def trial_count(sweep: Sweep | None) -> int:
    """A plain run is a sweep of one, and a finite space is never asked for more than it has."""
    return int(min(trial_limit(sweep), sweep.combinations)) if sweep else 1


def place(compute: Compute, base: str, nodes: list[Resources], trials: int, models: int = 1) -> Placement:
    """Refuses at once what the cluster can never give. `models` is how many base models share it."""
    use_gpu = compute.device == "gpu" or (compute.device == "auto" and any(node.gpus for node in nodes))
    nodes = [node for node in nodes if node.gpus or not use_gpu]
    if not nodes:
        raise InputError("compute.device is gpu, but the cluster has no GPU. Set it to auto or cpu.")
    asked_groups = 1 if compute.groups == "auto" else min(compute.groups, trials)
    asked = asked_groups * compute.workers
    if use_gpu:
        cpus = compute.cpus_per_worker or max(1, min(_MOST_CPUS_PER_GPU, *(n.cpus // n.gpus for n in nodes)))
    else:
        # As many cores as leave room for every worker: a second copy of the model costs more memory.
        sizes = range(max(node.cpus for node in nodes), 0, -1)
        fitting = (n for n in sizes if room(nodes, Resources(n, 0)) >= asked * models)
        cpus = compute.cpus_per_worker or next(fitting, 1)
    each = Resources(cpus, int(use_gpu))

    most = room(nodes, each)
    if asked > most:
        keys = "compute.workers" if asked_groups == 1 else "compute.groups × compute.workers"
        size = f"{counted(cpus, 'CPU')}{' and a GPU' * use_gpu}"
        raise InputError(
            f"{keys} is {asked}, but the cluster has room for {most} with {size} each. Lower it."
        )
    if use_gpu and compute.max_gpus:
        most = min(most, compute.max_gpus)
        if asked > most:
            raise InputError(f"compute.max_gpus is {most}, but the workers need {asked}. Raise it.")
    fixed_base = None if compute.strategy == "ddp" else base
    shape = Shape(compute.workers, each, compute.strategy, fixed_base, compute.offload)
    return Placement(
        min(trials, most // compute.workers) if compute.groups == "auto" else asked_groups, shape
    )


def room(nodes: list[Resources], each: Resources) -> int:
    """How many workers of this size fit."""
    return sum(min(n.cpus // each.cpus, n.gpus // each.gpus if each.gpus else n.cpus) for n in nodes)
