"""How jobs share warm groups. Pure."""

from collections import Counter
from dataclasses import dataclass

from orchestrator.cluster.placement import GroupResources, Resources


@dataclass(frozen=True)
class Demand:
    """What a job asks for."""

    shape: GroupResources
    base: str
    wanted: int  # groups
    held: int


@dataclass(frozen=True)
class Moves:
    grants: list[tuple[str, int | None]]  # a job, and an idle group for it, or None for a new one
    retirements: list[int]


def share(
    demands: dict[str, Demand],
    idle: dict[int, tuple[GroupResources, str]],
    free: list[Resources],
    keep_warm: bool,
) -> Moves:
    """The job with the fewest groups gets the next one. `idle` has each idle group's shape and base model.

    No group is taken from a job that has work for it, so no model is loaded twice for the sake of fairness.
    """
    idle, grants = dict(idle), list[tuple[str, int | None]]()
    held = Counter({job: demand.held for job, demand in demands.items()})
    blocked: set[str] = set()
    while asking := [job for job in demands if held[job] < demands[job].wanted and job not in blocked]:
        fitting = {job: _best_idle(demands[job], idle) for job in asking}
        # Among equals, a job whose model is loaded goes first, and then one whose model is on few groups.
        on_model = {
            job: sum(held[k] for k, d in demands.items() if d.base == demands[job].base) for job in asking
        }
        job = min(asking, key=lambda job: (held[job], not fitting[job][1], on_model[job]))
        shape, group = demands[job].shape, fitting[job][0]
        if group is not None:
            del idle[group]
        elif shape.fits(free):
            free = shape.taken_from(free)
        else:
            blocked.add(job)
            continue
        grants.append((job, group))
        held[job] += 1
    # Even a job with all its groups may need these devices, if those groups are still waiting for room.
    in_the_way = [g for g, (shape, _) in idle.items() if any(d.shape != shape for d in demands.values())]
    return Moves(grants, in_the_way if keep_warm else list(idle))


def _best_idle(demand: Demand, idle: dict[int, tuple[GroupResources, str]]) -> tuple[int | None, bool]:
    """An idle group that can serve the job, and whether it has the job's base model loaded."""
    usable = [(group, base == demand.base) for group, (shape, base) in idle.items() if shape == demand.shape]
    return max(usable, key=lambda found: found[1], default=(None, False))
