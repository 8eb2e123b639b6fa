import asyncio
import functools

import pytest

from workers.contract.protocol import MicroBatchLimits, Segment, WorkResult
from workers.contract.work_queue import Idle, Lease, WorkQueue
from workers.errors import RunError

A, B = Segment("a", {}, 1), Segment("b", {}, 1)
DONE = WorkResult(scores={"eval_loss": 1.0})


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("workers.contract.work_queue.POLL_SECONDS", 0.001)


def synchronous(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


@synchronous
async def test_an_item_is_leased_once_however_often_it_is_asked_for():
    queue = WorkQueue(wanted=2, max_failures=0)
    assert await queue.submit(A) is None
    assert await queue.lease(0) == Lease(A)
    assert await queue.submit(A) is None
    assert await queue.lease(1) == Idle.WAIT
    await queue.complete(0, DONE)
    assert await queue.submit(A) == DONE


@synchronous
async def test_a_dead_groups_item_is_retried_and_then_fails_with_the_cause():
    queue = WorkQueue(wanted=1, max_failures=1)
    await queue.submit(A)
    for group in range(2):
        assert await queue.lease(group) == Lease(A)
        await queue.group_died(group, "out of memory")
    assert "out of memory" in str((await queue.submit(A)).error)
    await queue.submit(B)
    assert (await queue.poll(1)).wanted == 1
    assert await queue.lease(2) == Lease(B)  # the other trials go on


@synchronous
async def test_only_deaths_without_progress_count_against_a_trial():
    queue = WorkQueue(wanted=1, max_failures=1)
    await queue.submit(A)
    for group, step in enumerate([1, 2, 3, 3]):
        assert await queue.lease(group) == Lease(A)
        await queue.report("a", {"step": step})
        await queue.group_died(group, "its node was taken")
    assert "its node was taken" in str((await queue.submit(A)).error)


@synchronous
async def test_an_item_that_is_sure_to_kill_its_group_is_not_retried():
    queue = WorkQueue(wanted=1, max_failures=3)
    await queue.submit(A)
    await queue.lease(0)
    await queue.mark_fatal(0, RunError("too large"))
    await queue.group_died(0, "lost its peer")
    assert str((await queue.submit(A)).error) == "too large"


@synchronous
async def test_a_restart_with_smaller_micro_batches_is_no_failure_and_holds_for_that_trial_alone():
    queue, smaller = WorkQueue(wanted=1, max_failures=0), MicroBatchLimits(8, 8, False, True)
    await queue.submit(A)
    await queue.lease(0)
    await queue.lower_limits(0, smaller, "Halved.")
    await queue.group_died(0, "out of memory")
    assert (await queue.poll(1)).notes == ["Halved. Starting again from the last checkpoint."]
    assert await queue.lease(1) == Lease(A, smaller)
    await queue.submit(B)
    assert await queue.lease(2) == Lease(B)


@synchronous
async def test_a_group_that_waits_for_data_gets_it_or_is_let_go():
    queue = WorkQueue(wanted=1, max_failures=0)
    assert await queue.wait_for_data() == Idle.WAIT
    await queue.provide_data("the job")
    assert await queue.wait_for_data() == "the job"
    await queue.close()
    assert await queue.wait_for_data() == Idle.LEAVE


@synchronous
async def test_waiters_are_released_when_no_group_is_left_and_none_can_start():
    queue = WorkQueue(wanted=2, max_failures=0)
    await queue.lease(1)
    await queue.group_died(0, "no driver")
    assert (await queue.poll(2)).wanted == 1
    assert await queue.submit(A) is None
    await queue.group_died(1, "no driver")
    assert (await queue.submit(A)).abandoned
    status = await queue.poll(2)
    assert (status.is_open, status.wanted) == (False, 0) and "no driver" in str(status.failure)


@synchronous
async def test_a_trial_returns_to_the_group_that_has_it_in_memory():
    queue = WorkQueue(wanted=2, max_failures=1)
    await queue.submit(A)
    await queue.lease(0)
    await queue.complete(0, DONE)
    following = Segment("a", {}, 2)
    await queue.submit(following)
    assert await queue.lease(1) == Idle.WAIT
    await queue.group_died(0, "gone")
    assert await queue.lease(1) == Lease(following)


@synchronous
async def test_an_idle_group_leaves_a_job_that_has_no_more_work_for_it():
    queue = WorkQueue(wanted=2, max_failures=0)
    await queue.submit(A)
    assert [await queue.lease(group) for group in (0, 1)] == [Lease(A), Idle.WAIT]
    assert (await queue.poll(1)).working == 2
    assert await queue.lease(1) == Idle.LEAVE
    await queue.complete(0, DONE)
    assert await queue.lease(0) == Idle.WAIT


@synchronous
async def test_closing_lets_a_running_item_checkpoint_first():
    queue = WorkQueue(wanted=1, max_failures=0)
    await queue.submit(A)
    await queue.lease(0)
    assert await queue.report("a", {"step": 1}) == "continue"
    await queue.wrap_up()
    assert await queue.report("a", {"step": 1}) == "wrap up"
    await queue.close()
    assert await queue.report("a", {"step": 1}) == "stop"
    assert await queue.submit(A) is None
    await queue.complete(0, DONE)
    assert await queue.submit(A) == DONE
    assert await queue.lease(0) == Idle.LEAVE
