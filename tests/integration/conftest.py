import pytest
import ray

from orchestrator.cluster.connection import private_cluster


@pytest.fixture(scope="session")
def cluster():
    """The address of the two-CPU cluster that these tests share. This process is connected to it."""
    with private_cluster(cpus=2):
        yield ray.get_runtime_context().gcs_address


def everything_is_free():
    free, total = ray.available_resources(), ray.cluster_resources()
    return all(free.get(name) == total[name] for name in ("CPU", "memory"))
