"""Async calls: borrows, streams, events and `await`."""

import asyncio
import random
import time
import weakref

import numpy as np
import pytest

import allfold
from allfold import Group
from forked import Flag, on_array_ranks
from time_limits import CALL_TIMEOUT_S

has_queued = Flag()


@on_array_ranks(2)
def test_unordered_calls_conflict_and_events_order_them(group: Group) -> None:
    alone, stream = Group(0, 1, "alone", name="alone"), allfold.Stream()
    data, copy = np.ones(8), np.zeros(4)
    if group.rank == 1:
        has_queued.wait()
        group.all_reduce(data[::2])
        return
    start = group.stream.record()
    group.all_reduce(data[::2], async_op=True)
    # Another wrapper of the same memory conflicts, and the elements in between do not.
    for async_op in False, True:
        with pytest.raises(allfold.ConflictError, match='all_reduce #1 on group "world"'):
            alone.all_reduce(data.data, async_op=async_op)
    alone.all_reduce(data[1::2])
    event = group.stream.record()
    assert not event.query() and event.is_wait_owed()
    with pytest.raises(TypeError, match="not a .*Stream"):
        stream.wait_event(group.stream)
    assert group.stream is group.stream
    stream.wait_event(event)
    alone.all_reduce(data[::2], out=copy, stream=stream)
    with pytest.raises(allfold.TimedOutError, match="waiting for rank 1"):
        stream.synchronize(0.01)
    has_queued.set()
    stream.synchronize()
    assert copy.tolist() == [2] * 4
    assert event.query() and not event.is_wait_owed() and event.elapsed_since(start) > 0


@on_array_ranks(2)
def test_a_blocking_call_comes_after_queued_ones_on_its_array(group: Group) -> None:
    data = np.ones(300_000)
    for _ in range(4):
        group.all_reduce(data, async_op=True)
    group.all_reduce(data)
    assert (data == 32).all()


has_dropped = Flag()


@on_array_ranks(2)
def test_a_call_keeps_its_array_alive_and_no_longer(group: Group) -> None:
    data = np.ones(100_000)
    if group.rank == 1:
        has_dropped.wait()
    group.all_reduce(data, async_op=True)
    array = weakref.ref(data)
    del data
    if group.rank == 0:
        assert array() is not None
        has_dropped.set()
    group.barrier()
    deadline = time.monotonic() + CALL_TIMEOUT_S
    while array() is not None and time.monotonic() < deadline:
        group.stream.synchronize()
    assert array() is None


loop_ran = Flag()


@on_array_ranks(2)
def test_await_lets_the_loop_run_and_raises_errors(group: Group) -> None:
    async def main() -> None:
        data = np.ones(3)
        if group.rank == 0:
            asyncio.get_running_loop().call_soon(loop_ran.set)
        else:
            loop_ran.wait()
        await group.all_reduce(data, async_op=True)
        assert data.tolist() == [2] * 3
        with pytest.raises(allfold.MismatchError):
            await group.all_reduce(data[group.rank :], async_op=True)

    asyncio.run(main())


@on_array_ranks(2)
def test_seeded_open_calls_on_overlapping_views_act_as_if_made_one_by_one(group):
    side, peer = group.subgroup("side", [0, 1]), 1 - group.rank
    for seed in range(20):
        draw = random.Random(seed)
        expected = np.arange(2 * 64, dtype=np.uint64).reshape(2, 64)
        data, works = expected[group.rank].copy(), []

        def view(length, draw=draw):
            step = draw.choice([1, 1, 2, 3])
            start = draw.choice([0, draw.randrange(64 - length * step)])
            return slice(start, start + length * step, step)

        # One rank has all of its calls open before the other makes any.
        if group.rank == seed % 2:
            side.barrier()
        for _ in range(100):
            length = draw.choice([1, 4, 16])
            at, to, source = view(length), view(length), draw.randrange(3)
            if source == 2:
                works.append(group.all_reduce(data[at], async_op=True))
                expected[:, at] = expected[:, at].sum(0)
                continue
            transfer, part = (group.send, at) if group.rank == source else (group.recv, to)
            works.append(transfer(data[part], peer, async_op=True))
            expected[1 - source, to] = expected[source, at]
        if group.rank != seed % 2:
            side.barrier()
        draw.shuffle(works)
        for work in works:
            work.wait()
        assert (data == expected[group.rank]).all(), seed
