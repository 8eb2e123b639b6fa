from orchestrator.cluster.allocation import Demand, IdleGroup, Moves, allocate
from orchestrator.cluster.placement import GroupResources, Resources

ONE, PAIR = (GroupResources(workers, Resources(1, 1), "ddp", None) for workers in (1, 2))
NOTHING = [Resources(0, 0)]


def gpus(count):
    return [Resources(64, count)]


def test_free_devices_are_dealt_out_evenly_and_no_job_gets_more_than_it_wants():
    demands = {"a": Demand(ONE, "m", 16, 0), "b": Demand(ONE, "m", 1, 0), "c": Demand(PAIR, "m", 16, 0)}
    assert [job for job, _ in allocate(demands, {}, gpus(8), False).grants] == list("abcaca")


def test_different_models_start_side_by_side():
    demands = {job: Demand(ONE, model, 1, 0) for job, model in {"a": "m", "b": "m", "c": "other"}.items()}
    assert allocate(demands, {}, gpus(2), False).grants == [("a", None), ("c", None)]


def test_an_idle_group_goes_to_the_job_whose_model_it_has_before_any_group_starts():
    demands = {"a": Demand(ONE, "other", 1, 0), "b": Demand(ONE, "m", 1, 0)}
    assert allocate(demands, {7: IdleGroup(ONE, "m")}, gpus(1), False) == Moves([("b", 7), ("a", None)], [])
    assert allocate({"a": demands["a"]}, {7: IdleGroup(ONE, "m")}, gpus(1), False) == Moves([("a", 7)], [])


def test_a_group_that_nobody_wants_ends_unless_it_is_kept_warm():
    demands, idle = {"a": Demand(ONE, "m", 1, 1)}, {7: IdleGroup(ONE, "m")}
    assert allocate(demands, idle, NOTHING, keep_warm=False) == Moves([], [7])
    assert allocate(demands, idle, NOTHING, keep_warm=True) == Moves([], [])


def test_warm_groups_make_way_for_a_job_of_another_size():
    idle = {7: IdleGroup(ONE, "m"), 8: IdleGroup(ONE, "m")}
    assert allocate({"a": Demand(PAIR, "m", 1, 0)}, idle, NOTHING, keep_warm=True) == Moves([], [7, 8])


def test_a_worker_needs_its_room_on_one_node_of_the_right_kind():
    free = [Resources(1, 1, "A10G"), Resources(1, 1, "A10G"), Resources(8, 0)]
    for worker, grants in [(Resources(1, 1, "A10G"), 2), (Resources(2, 1), 0), (Resources(1, 1, "H100"), 0)]:
        demand = Demand(GroupResources(1, worker, "ddp", None), "m", 16, 0)
        assert len(allocate({"a": demand}, {}, free, False).grants) == grants
