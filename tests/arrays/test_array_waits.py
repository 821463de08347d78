"""What a wait in Python does to a call's clock, and what a signal handler may do during one."""

import asyncio
import signal
import threading
import time

import numpy as np
import pytest

import allfold
from forked import on_array_ranks, on_both_links, signal_once_blocked_in
from time_limits import CALL_TIMEOUT_S


@on_array_ranks(2)
def test_a_signal_handler_may_make_calls_during_a_blocking_one(group):
    outer, inner = np.ones(100_000), np.full(4, 100.0)
    if group.rank == 0:

        def handler(*_):
            group.send(np.zeros(1), 1)
            group.all_reduce(inner)

        signal.signal(signal.SIGUSR1, handler)
        signal_once_blocked_in("all_reduce", signal.SIGUSR1)
        group.all_reduce(outer)
    else:
        group.recv(np.zeros(1), 0)
        group.all_reduce(outer)
        group.all_reduce(inner)
    assert set(outer) == {2} and set(inner) == {200}


@on_array_ranks(2)
def test_the_clock_of_a_receive_runs_while_it_is_awaited(group):
    async def await_twice(work):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(work, 0.01)
        await asyncio.sleep(4)
        assert not work.is_done()
        await work

    with pytest.raises(allfold.LateError):
        if group.rank == 0:
            group.set_timeout(3)
            asyncio.run(await_twice(group.recv(np.zeros(1), 1, stream=group.stream)))
        else:
            group.recv(np.zeros(1), 0)


@on_array_ranks(2)
def test_shutdown_waits_for_a_peer_that_is_over_half_a_minute_late(group):
    other = group.subgroup("other", [0, 1])
    summed, sent = np.ones(4), np.full(1 << 20, 7.0 * (1 - group.rank))
    if group.rank == 0:
        other.set_timeout(CALL_TIMEOUT_S)
        group.all_reduce(summed, async_op=True)
        other.send(sent, 1, async_op=True)
        leaving = threading.Thread(target=other.shutdown)
        leaving.start()
        group.shutdown()
        leaving.join()
    else:
        time.sleep(31)
        group.all_reduce(summed)
        other.recv(sent, 0)
    assert set(summed) == {2} and set(sent) == {7}


@on_both_links()
def test_waiting_for_any_or_all_of_several(group):
    if group.rank > 0:
        group.recv(bytearray(1), 0)
        group.send(bytes([group.rank]), 0)
        group.barrier()
        return
    replies = [bytearray(1) for _ in range(3)]
    works = [None, *(group.recv(replies[it], it, async_op=True) for it in (1, 2))]
    for wait in allfold.wait_any, allfold.wait_all:
        with pytest.raises(allfold.TimedOutError, match="waiting for rank 1"):
            wait(works, timeout=0.01)
    group.send(b"!", 2)
    assert allfold.wait_any(works) == 2 and replies[2] == b"\2"
    works[2] = group.barrier(async_op=True)
    group.send(b"!", 1)
    allfold.wait_all(iter(works))
    assert replies[1] == b"\1" and works[2].is_done()
    allfold.wait_all([])
    with pytest.raises(ValueError, match="no Work"):
        allfold.wait_any([None])
    with pytest.raises(TypeError, match="not bytearray"):
        allfold.wait_any(replies)


@on_array_ranks(size=1)
def test_wait_any_takes_a_generator(group):
    assert allfold.wait_any(it for it in [None, group.barrier(async_op=True)]) == 1
