"""From a spec to how many trials it has and where they run. Pure."""

from dataclasses import dataclass, replace

from orchestrator.text import counted
from workers.errors import InputError
from workers.sections import Compute

_MOST_CPUS_PER_GPU = 4
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Resources:
    """What a node has, or what a worker needs."""

    cpus: int
    gpus: float
    accelerator: str | None = None  # the kind of GPU

    def holds(self, each: "Resources") -> int:
        """How many workers of this size. None gets parts of two GPUs."""
        if each.accelerator not in (None, self.accelerator):
            return 0
        if not each.gpus:
            return self.cpus // each.cpus
        whole, rest = divmod(self.gpus + _ROUNDING, 1)
        return min(
            self.cpus // each.cpus, int(whole) * int((1 + _ROUNDING) / each.gpus) + int(rest / each.gpus)
        )

    def __str__(self) -> str:
        if not self.gpus:
            return counted(self.cpus, "CPU")
        kind = f"{self.accelerator} GPU" if self.accelerator else "GPU"
        return f"{self.gpus:g} {kind}" if self.accelerator or self.gpus != 1 else "a GPU"


@dataclass(frozen=True)
class GroupResources:
    """What a group fixes when it starts. It can serve any job of the same shape."""

    workers: int
    per_worker: Resources
    strategy: str
    base: str | None  # DeepSpeed is set up once per process, for one model's precision
    offload: bool = False

    def fits(self, nodes: list[Resources]) -> bool:
        return room(nodes, self.per_worker) >= self.workers

    def taken_from(self, nodes: list[Resources], groups: int = 1) -> list[Resources]:
        """What is left of the nodes after as many of the groups' workers as they hold."""
        each, wanted, left = self.per_worker, self.workers * groups, []
        for node in nodes:
            count = min(wanted, node.holds(each))
            wanted -= count
            left.append(replace(node, cpus=node.cpus - count * each.cpus, gpus=node.gpus - count * each.gpus))
        return left


@dataclass(frozen=True)
class Placement:
    groups: int  # the most that the job can use
    shape: GroupResources
    min_groups: int = 0  # groups to ask an autoscaler for

    def of(self, groups: int) -> str:
        count = self.shape.workers
        workers = f"{counted(count, 'worker')} with {self.shape.per_worker}{' each' * (count > 1)}"
        return workers if groups == 1 else f"{groups} groups of {workers}"


def place(
    compute: Compute, base: str, nodes: list[Resources], trials: int, models: int = 1, grows: bool = False
) -> Placement:
    """Refuses at once what the cluster can never give. `models` is how many base models share it."""
    use_gpu = compute.wants_gpu or (compute.device == "auto" and any(node.gpus for node in nodes))
    asked_groups = 1 if compute.groups == "auto" else min(compute.groups, trials)
    asked = asked_groups * compute.workers
    if use_gpu:
        each = _gpu_worker(compute, nodes, grows)
    else:
        # As many cores as leave room for every worker: a second copy of the model costs more memory.
        sizes = range(max(node.cpus for node in nodes), 0, -1)
        fitting = (n for n in sizes if room(nodes, Resources(n, 0)) >= asked * models)
        each = Resources(compute.cpus_per_worker or next(fitting, 1), 0)

    most = max(room(nodes, each), asked * grows)
    if asked > most:
        keys = "compute.workers" if asked_groups == 1 else "compute.groups × compute.workers"
        size = counted(each.cpus, "CPU") + f" and {each}" * bool(use_gpu)
        raise InputError(
            f"{keys} is {asked}, but the cluster has room for {most} with {size} each. Lower it."
        )
    if use_gpu and compute.max_gpus:
        most = min(most, Resources(most, compute.max_gpus).holds(Resources(1, each.gpus)))
        if asked > most:
            raise InputError(
                f"compute.max_gpus is {compute.max_gpus}, but the workers need "
                f"{asked * each.gpus:g}. Raise it."
            )
    fixed_base = None if compute.strategy == "ddp" else base
    shape = GroupResources(compute.workers, each, compute.strategy, fixed_base, compute.offload)
    groups = min(trials, most // compute.workers) if compute.groups == "auto" else asked_groups
    return Placement(groups, shape, asked_groups * grows)


def _gpu_worker(compute: Compute, nodes: list[Resources], grows: bool) -> Resources:
    share, kind = compute.gpus_per_worker, compute.accelerator
    fitting = [node for node in nodes if node.gpus and kind in (None, node.accelerator)]
    if not (fitting or grows):
        if kinds := sorted({node.accelerator or "GPUs of no known kind" for node in nodes if node.gpus}):
            raise InputError(
                f"compute.accelerator is {kind}, but the cluster has {', '.join(kinds)}. Change it."
            )
        if compute.device == "gpu":
            raise InputError("compute.device is gpu, but the cluster has no GPU. Set it to auto or cpu.")
        key = "accelerator" if kind else "gpus_per_worker"
        raise InputError(f"compute.{key} is set, but the cluster has no GPU. Remove it.")
    cpus = min((int(node.cpus * share / node.gpus) for node in fitting), default=1)
    return Resources(compute.cpus_per_worker or max(1, min(_MOST_CPUS_PER_GPU, cpus)), share, kind)


def shrunk(compute: Compute, placement: Placement, nodes: list[Resources]) -> Placement | None:
    """A smaller group for what is left of a cluster. None where that could cost the job its memory."""
    each = placement.shape.per_worker
    if not compute.cpus_per_worker and not room(nodes, each):
        usable = [node.cpus for node in nodes if node.holds(replace(each, cpus=1))]
        each = replace(each, cpus=max(usable, default=1))
    if compute.strategy != "ddp" or not (most := room(nodes, each)):
        return None
    workers = min(most, placement.shape.workers)
    return replace(placement, shape=replace(placement.shape, workers=workers, per_worker=each))


def room(nodes: list[Resources], each: Resources) -> int:
    """How many workers of this size fit."""
    return sum(node.holds(each) for node in nodes)
