"""Fair allocation of worker groups among jobs, as a pure function."""

from collections import Counter
from typing import NamedTuple

from orchestrator.cluster.placement import GroupResources, Resources


class Demand(NamedTuple):
    """How many groups a job wants and has, of what size, and for which base model."""

    resources: GroupResources
    base: str
    wanted: int
    held: int


class IdleGroup(NamedTuple):
    resources: GroupResources
    base: str  # the model that it has loaded


class Moves(NamedTuple):
    grants: list[tuple[str, int | None]]  # a job, and an idle group for it, or None for a new one
    retirements: list[int]


def allocate(
    demands: dict[str, Demand], idle: dict[int, IdleGroup], free: list[Resources], keep_warm: bool
) -> Moves:
    """Gives the next group to the job that has fewest, until no job wants or has room for another.

    No group is taken from a job that has work for it, so no model is loaded twice for the sake of fairness.
    """
    idle = dict(idle)
    grants: list[tuple[str, int | None]] = []
    held = Counter({job: demand.held for job, demand in demands.items()})
    blocked: set[str] = set()

    def priority(job: str) -> tuple[int, bool, int]:
        """Breaks ties for a job whose model is loaded, and then for one whose model is on few groups."""
        resources, base = demands[job].resources, demands[job].base
        groups_on_model = sum(held[other] for other in demands if demands[other].base == base)
        return held[job], IdleGroup(resources, base) not in idle.values(), groups_on_model

    while asking := [job for job in demands if held[job] < demands[job].wanted and job not in blocked]:
        job = min(asking, key=priority)
        demand = demands[job]
        usable = [number for number in idle if idle[number].resources == demand.resources]
        group = max(usable, key=lambda number: idle[number].base == demand.base, default=None)
        if group is not None:
            del idle[group]
        elif demand.resources.fits(free):
            free = demand.resources.taken_from(free)
        else:
            blocked.add(job)
            continue
        grants.append((job, group))
        held[job] += 1
    # Even a job with all its groups may need an idle group's devices, if its own are still waiting for room.
    sizes = {demand.resources for demand in demands.values()}
    return Moves(grants, [number for number in idle if not keep_warm or sizes - {idle[number].resources}])
