"""The worker pool pins processes and kills cancelled calls, however its workers are started."""

import asyncio
from contextlib import closing

import pytest

from hybrid3d.errors import RunError
from hybrid3d.workers.calls import Call, CallFailed, WorkerDied
from hybrid3d.workers.pool import WorkerPool
from hybrid3d.workers.starters import ForkingStarter, Starter
from tests import ROOT
from tests.rewards.pools import is_running
from tests.workers.service import Notebook


@pytest.fixture(params=["fresh", "forked"])
def with_pool(request, monkeypatch):
    """Return a function that runs a coroutine function on a pool of at most `size` workers."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    async def run(scenario, size):
        if request.param == "fresh":
            pool = WorkerPool(Starter(Notebook, "loading"), size, size)
        else:
            pool = WorkerPool(ForkingStarter(Notebook, "loading", "the limit"), 0, size)
        with closing(pool):
            async with asyncio.timeout(60):
                await pool.start()
                await scenario(pool)

    return lambda scenario, size: asyncio.run(run(scenario, size))


def ask(where, *payload, timeout_s=60):
    return asyncio.ensure_future(where.run(Call(payload, timeout_s)))


async def ended(pid):
    while is_running(pid):
        await asyncio.sleep(0.01)


def test_a_pinned_process_keeps_its_object_and_takes_no_other_call(with_pool):
    async def episode(pool, name):
        async with pool.pinned() as worker:
            for _ in range(3):
                notes = await ask(worker, "note", name)
                await ask(pool, "note", "another's")
            return notes

    async def scenario(pool):
        assert await asyncio.gather(episode(pool, "a"), episode(pool, "b")) == [
            ["a", "a", "a"],
            ["b", "b", "b"],
        ]

    with_pool(scenario, size=3)


def test_pins_wait_for_a_place_and_a_released_process_is_used_again(with_pool):
    async def episode(pool):
        async with pool.pinned() as worker:
            return await ask(worker, "pid")

    async def scenario(pool):
        async with pool.pinned() as worker:
            cancelled = asyncio.create_task(episode(pool))
            waiting = asyncio.create_task(episode(pool))
            pid = await ask(worker, "pid")
            await ask(worker, "note", "slow", 0.2)
            assert not waiting.done()
            cancelled.cancel()
        assert await waiting == pid
        assert await ask(pool, "pid") == pid

    with_pool(scenario, size=1)


def test_a_pinned_object_can_be_closed_after_an_error_an_async_timeout_and_a_cancel(with_pool):
    async def scenario(pool):
        async with pool.pinned() as worker:
            pid = await ask(worker, "pid")
            await ask(worker, "note", "reset")
            with pytest.raises(CallFailed, match="no luck"):
                await ask(worker, "fail")
            with pytest.raises(TimeoutError):
                await ask(worker, "wait", timeout_s=0.5)
            abandoned = ask(worker, "note", "step", 0.2)
            await asyncio.sleep(0)
            abandoned.cancel()
            assert await ask(worker, "note", "close") == ["reset", "step", "close"]
        await ended(pid)  # The call that timed out may have left threads or subprocesses there.
        assert await ask(pool, "note", "new") == ["new"]

    with_pool(scenario, size=1)


@pytest.mark.parametrize(
    ("payload", "timeout_s", "error"),
    [(["die"], 60, WorkerDied), (["note", "slow", 999], 0.1, TimeoutError)],
)
def test_a_pinned_process_that_is_lost_is_not_silently_replaced(
    payload, timeout_s, error, with_pool
):
    async def scenario(pool):
        async with pool.pinned() as worker:
            with pytest.raises(error):
                await ask(worker, *payload, timeout_s=timeout_s)
            with pytest.raises(WorkerDied):
                await ask(worker, "note", "close")
        assert await ask(pool, "note", "new") == ["new"]

    with_pool(scenario, size=1)


def test_a_cancelled_call_is_killed_with_its_process(with_pool):
    async def scenario(pool):
        pid = await ask(pool, "pid")
        call = ask(pool, "note", "slow", 999)
        await asyncio.sleep(0)
        call.cancel()
        await ended(pid)
        assert await ask(pool, "note", "new") == ["new"]

    with_pool(scenario, size=1)


def test_what_cannot_be_pickled_fails_only_its_own_call(with_pool):
    async def scenario(pool):
        await ask(pool, "note", "before")
        with pytest.raises(CallFailed, match="arguments cannot be sent"):
            await ask(pool, "note", lambda: None)
        with pytest.raises(CallFailed, match="result cannot be sent"):
            await ask(pool, "unsendable")
        long = "x" * 10**7
        assert await ask(pool, "note", long) == ["before", long]

    with_pool(scenario, size=1)


def test_closing_the_pool_ends_pinned_processes_and_fails_their_calls(with_pool):
    async def scenario(pool):
        async with pool.pinned() as worker:
            pid = await ask(worker, "pid")
            calls = [ask(worker, "wait"), ask(pool, "pid")]
            await asyncio.sleep(0)
            pool.close()
            assert not is_running(pid)
            for call in calls:
                with pytest.raises(RunError, match="the run has ended"):
                    await call

    with_pool(scenario, size=1)
