import asyncio
import functools

import pytest

from orchestrator.cluster.work_queue import WorkQueue
from workers.contract.protocol import MicroBatchLimits, Segment, WorkResult
from workers.errors import RunError

A, B = Segment("a", {}, 1), Segment("b", {}, 1)
DONE = WorkResult(scores={"eval_loss": 1.0})


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.work_queue.POLL_SECONDS", 0.001)


def synchronous(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


@synchronous
async def test_a_task_is_leased_once_however_often_it_is_asked_for():
    queue = WorkQueue(wanted=2, max_failures=0)
    assert await queue.perform(A) is None
    assert await queue.lease(0) == (True, A, None)
    assert await queue.perform(A) is None
    assert await queue.lease(1) == (True, None, None)
    await queue.complete(0, DONE)
    assert await queue.perform(A) == DONE


@synchronous
async def test_a_dead_groups_task_is_retried_and_then_fails_with_the_cause():
    queue = WorkQueue(wanted=1, max_failures=1)
    await queue.perform(A)
    for group in range(2):
        assert await queue.lease(group) == (True, A, None)
        await queue.group_died(group, "out of memory")
    assert "out of memory" in str((await queue.perform(A)).error)
    await queue.perform(B)
    assert (await queue.take_news(1)).wanted == 1
    assert await queue.lease(2) == (True, B, None)  # the other trials go on


@synchronous
async def test_only_deaths_without_progress_count_against_a_trial():
    queue = WorkQueue(wanted=1, max_failures=1)
    await queue.perform(A)
    for group, step in enumerate([1, 2, 3, 3]):
        assert await queue.lease(group) == (True, A, None)
        await queue.report("a", {"step": step})
        await queue.group_died(group, "its node was taken")
    assert "its node was taken" in str((await queue.perform(A)).error)


@synchronous
async def test_a_task_that_is_sure_to_kill_its_group_is_not_retried():
    queue = WorkQueue(wanted=1, max_failures=3)
    await queue.perform(A)
    await queue.lease(0)
    await queue.blame(0, RunError("too large"))
    await queue.group_died(0, "lost its peer")
    assert str((await queue.perform(A)).error) == "too large"


@synchronous
async def test_a_restart_with_less_at_once_is_no_failure_and_holds_for_that_trial_alone():
    queue, smaller = WorkQueue(wanted=1, max_failures=0), MicroBatchLimits(8, 8, False, True)
    await queue.perform(A)
    await queue.lease(0)
    await queue.shrink(0, smaller, "Halved.")
    await queue.group_died(0, "out of memory")
    assert (await queue.take_news(1)).notes == ["Halved. Starting again from the last checkpoint."]
    assert await queue.lease(1) == (True, A, smaller)
    await queue.perform(B)
    assert await queue.lease(2) == (True, B, None)


@synchronous
async def test_a_group_that_waits_for_data_gets_it_or_is_let_go():
    queue = WorkQueue(wanted=1, max_failures=0)
    assert await queue.provided() == (True, None)
    await queue.provide("the job")
    assert await queue.provided() == (True, "the job")
    await queue.close()
    assert not (await queue.provided())[0]


@synchronous
async def test_waiters_are_released_when_no_group_is_left_and_none_can_start():
    queue = WorkQueue(wanted=2, max_failures=0)
    await queue.lease(1)
    await queue.group_died(0, "no driver")
    assert (await queue.take_news(2)).wanted == 1
    assert await queue.perform(A) is None
    await queue.group_died(1, "no driver")
    assert (await queue.perform(A)).abandoned
    news = await queue.take_news(2)
    assert (news.is_open, news.wanted) == (False, 0) and "no driver" in str(news.failure)


@synchronous
async def test_a_trial_returns_to_the_group_that_has_it_in_memory():
    queue = WorkQueue(wanted=2, max_failures=1)
    await queue.perform(A)
    await queue.lease(0)
    await queue.complete(0, DONE)
    following = Segment("a", {}, 2)
    await queue.perform(following)
    assert await queue.lease(1) == (True, None, None)
    await queue.group_died(0, "gone")
    assert await queue.lease(1) == (True, following, None)


@synchronous
async def test_an_idle_group_leaves_a_job_that_has_no_more_work_for_it():
    queue = WorkQueue(wanted=2, max_failures=0)
    await queue.perform(A)
    assert [await queue.lease(group) for group in (0, 1)] == [(True, A, None), (True, None, None)]
    assert (await queue.take_news(1)).working == 2
    assert await queue.lease(1) == (False, None, None)
    await queue.complete(0, DONE)
    assert await queue.lease(0) == (True, None, None)


@synchronous
async def test_closing_lets_a_running_task_checkpoint_first():
    queue = WorkQueue(wanted=1, max_failures=0)
    await queue.perform(A)
    await queue.lease(0)
    assert await queue.report("a", {"step": 1}) == "continue"
    await queue.wrap_up()
    assert await queue.report("a", {"step": 1}) == "wrap up"
    await queue.close()
    assert await queue.report("a", {"step": 1}) == "stop"
    assert await queue.perform(A) is None
    await queue.complete(0, DONE)
    assert await queue.perform(A) == DONE
    assert await queue.lease(0) == (False, None, None)
