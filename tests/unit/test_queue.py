import asyncio
import functools

import pytest

from orchestrator.queue import TaskQueue
from workers.protocol import Outcome, Segment

A, B = Segment("a", {}, 1), Segment("b", {}, 1)
DONE = Outcome(eval_loss=1.0)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("orchestrator.queue.POLL_SECONDS", 0.001)


def synchronous(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


@synchronous
async def test_a_task_is_leased_once_however_often_it_is_asked_for():
    queue = TaskQueue(groups=2, max_failures=0)
    assert await queue.perform(A) is None
    assert await queue.lease(0) == (True, A)
    assert await queue.perform(A) is None
    assert await queue.lease(1) == (True, None)
    await queue.complete(0, DONE)
    assert await queue.perform(A) == DONE


@synchronous
async def test_a_dead_groups_task_is_retried_and_then_fails_with_the_cause():
    queue = TaskQueue(groups=1, max_failures=1)
    await queue.perform(A)
    for _ in range(2):
        assert await queue.lease(0) == (True, A)
        assert await queue.group_died(0, "out of memory")
    assert "out of memory" in str((await queue.perform(A)).error)
    await queue.perform(B)
    assert await queue.lease(0) == (True, B)  # the other trials go on


@synchronous
async def test_waiters_are_released_when_no_group_is_left():
    queue = TaskQueue(groups=2, max_failures=0)
    assert not await queue.group_died(0, "no driver")
    assert await queue.perform(A) is None
    assert not await queue.group_died(1, "no driver")
    assert (await queue.perform(A)).abandoned
    is_open, failure = await queue.state()
    assert not is_open and "no driver" in str(failure)


@synchronous
async def test_a_trial_returns_to_the_group_that_has_it_in_memory():
    queue = TaskQueue(groups=2, max_failures=1)
    await queue.perform(A)
    await queue.lease(0)
    await queue.complete(0, DONE)
    following = Segment("a", {}, 2)
    await queue.perform(following)
    assert await queue.lease(1) == (True, None)
    await queue.group_died(0, "gone")
    assert await queue.lease(1) == (True, following)


@synchronous
async def test_closing_lets_a_running_task_checkpoint_first():
    queue = TaskQueue(groups=1, max_failures=0)
    await queue.perform(A)
    await queue.lease(0)
    assert not await queue.report("a", {})
    await queue.close()
    assert await queue.report("a", {})
    assert await queue.perform(A) is None
    await queue.complete(0, DONE)
    assert await queue.perform(A) == DONE
    assert await queue.lease(0) == (False, None)
