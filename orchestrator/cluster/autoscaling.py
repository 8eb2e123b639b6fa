"""Asks an autoscaler for nodes, in a way that can be taken back and that ends with the driver.

A `TorchTrainer` that is started without room would ask too, but it would go on asking for ever.
"""

import threading

from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from orchestrator.cluster.placement import GroupResources


class Reservations:
    """Room for one job's groups."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: list[PlacementGroup] = []
        self._closed = False

    def keep(self, shape: GroupResources, groups: int) -> int:
        """Keeps asking for room for so many. Returns for how many it has come, and frees that for them."""
        each = shape.per_worker
        bundle = {"CPU": each.cpus, "GPU": each.gpus}
        bundle |= {f"accelerator_type:{each.accelerator}": 0.001} if each.accelerator else {}
        with self._lock:
            groups = 0 if self._closed else max(0, groups)
            self._pending += [
                placement_group([bundle] * shape.workers) for _ in range(len(self._pending), groups)
            ]
            ready = [
                one for one in self._pending[:groups] if placement_group_table(one)["state"] == "CREATED"
            ]
            self._withdraw(ready + self._pending[groups:])
        return len(ready)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._withdraw(self._pending)

    def _withdraw(self, reservations: list[PlacementGroup]) -> None:
        for one in reservations:
            remove_placement_group(one)
        self._pending = [one for one in self._pending if one not in reservations]
