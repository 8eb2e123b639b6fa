import pytest

from orchestrator.cluster.placement import GroupResources, Placement, Resources, place, shrunk
from workers.errors import InputError
from workers.sections import Compute, Sweep
from workers.sections.sweep import trial_count

LAPTOP, GPU_NODES = [Resources(8, 0)], [Resources(4, 0), Resources(32, 4), Resources(32, 4)]
MIXED = [Resources(16, 2, "A10G"), Resources(32, 4, "H100")]


def placed(nodes, trials=16, models=1, autoscales=False, **compute):
    return place(Compute(**compute), "base", nodes, trials, models, autoscales)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        (LAPTOP, {}, (1, 1, 8, 0)),
        (LAPTOP, {"workers": 2}, (1, 2, 4, 0)),
        (LAPTOP, {"groups": 2, "workers": 2}, (2, 2, 2, 0)),
        (LAPTOP, {"cpus_per_worker": 2}, (4, 1, 2, 0)),
        (LAPTOP, {"models": 2, "trials": 1}, (1, 1, 4, 0)),
        (GPU_NODES, {}, (8, 1, 4, 1)),
        (GPU_NODES, {"trials": 3}, (3, 1, 4, 1)),
        (GPU_NODES, {"workers": 2, "max_gpus": 5}, (2, 2, 4, 1)),
        (GPU_NODES, {"device": "cpu"}, (2, 1, 32, 0)),
        (MIXED, {"accelerator": "H100"}, (4, 1, 4, 1, "H100")),
        (MIXED, {"gpus_per_worker": 0.5}, (12, 1, 4, 0.5)),
        (MIXED, {"gpus_per_worker": 0.4, "max_gpus": 2}, (4, 1, 3, 0.4)),
        (MIXED, {"gpus_per_worker": 0.1, "accelerator": "A10G", "trials": 99}, (16, 1, 1, 0.1, "A10G")),
    ],
)
def test_a_job_may_use_as_many_groups_as_fit(nodes, options, expected):
    groups, workers, *worker = expected
    assert placed(nodes, **options) == Placement(
        groups, GroupResources(workers, Resources(*worker), "ddp", None)
    )


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([Resources(2, 0)], {"workers": 8}, "compute.workers is 8, but the cluster has room for 2"),
        (LAPTOP, {"cpus_per_worker": 9}, "room for 0 with 9 CPUs"),
        (LAPTOP, {"device": "gpu"}, "has no GPU"),
        (LAPTOP, {"gpus_per_worker": 0.5}, "gpus_per_worker is set, but the cluster has no GPU"),
        (MIXED, {"accelerator": "L4"}, "accelerator is L4, but the cluster has A10G, H100"),
        (GPU_NODES, {"workers": 4, "max_gpus": 2}, "compute.max_gpus is 2, but the workers need 4"),
    ],
)
def test_what_the_cluster_can_never_give_is_refused(nodes, options, message):
    with pytest.raises(InputError, match=message):
        placed(nodes, **options)


def test_a_cluster_that_grows_is_asked_for_what_it_lacks():
    found = placed([Resources(0, 0)], autoscales=True, accelerator="H100", workers=2, groups=3)
    assert found == Placement(3, GroupResources(2, Resources(1, 1, "H100"), "ddp", None), min_groups=3)
    assert placed([Resources(0, 0)], autoscales=True).groups == 1  # `auto` buys no more than it must


def test_a_group_shrinks_to_what_is_left_unless_its_workers_shard_the_model():
    compute, left = Compute(workers=8), GPU_NODES[:2]
    before = placed(GPU_NODES, workers=8)
    assert shrunk(compute, before, left).resources == GroupResources(4, Resources(4, 1), "ddp", None)
    assert shrunk(compute, before, left[:1]) is None
    assert shrunk(Compute(workers=8, strategy="zero3"), before, left) is None
    assert shrunk(Compute(), placed(LAPTOP), [Resources(2, 0)]).resources.per_worker == Resources(2, 0)


def test_a_sweep_has_no_more_trials_than_its_space():
    space = {"lora.r": [4, 8, 8], "train.batch_size": {"int": [1, 10]}}
    assert trial_count(Sweep(space=space, search="grid")) == 20
    assert trial_count(Sweep(space=space)) == 16
    assert trial_count(Sweep(space=space, trials=50)) == 20
    assert trial_count(None) == 1
