import os

import psutil
import pytest
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.torch import TorchTrainer

from orchestrator.cluster.connection import connect
from orchestrator.cluster.ray_compat import NoCleanerWithoutDashboard
from orchestrator.cluster.worker_group import LoopbackConfig


@pytest.mark.acceptance
def test_two_ranks_meet_at_a_store_that_listens_on_loopback_alone(tmp_path):
    class Trainer(NoCleanerWithoutDashboard, TorchTrainer):
        pass

    def on_each_rank():
        rank = get_context().get_world_rank()
        dist.all_reduce(total := torch.tensor(rank + 1))
        assert (total, dist.get_rank(), os.environ["LOCAL_RANK"]) == (3, rank, str(rank))
        assert dist.get_backend() == "gloo"  # whatever devices the node has
        listening = [found.laddr for found in psutil.Process().net_connections() if found.status == "LISTEN"]
        store = [address.ip for address in listening if address.port == int(os.environ["MASTER_PORT"])]
        (tmp_path / f"rank-{rank}").write_text(" ".join(store))

    with connect("local"):
        Trainer(
            on_each_rank,
            torch_config=LoopbackConfig(),
            scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
            run_config=RunConfig(storage_path=str(tmp_path)),
        ).fit()
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["127.0.0.1", ""]
