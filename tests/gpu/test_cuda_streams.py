"""Calls keep their place among the work on CUDA streams, and their memory until they end.

Most tests run twice. The first run loads kernels and fills the allocator's cache, which may wait
for the whole device and so hide a fault.
"""

import importlib.util
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from gpu_ranks import DEVICE, DEVICE_MODULE, Job, assert_busy, keep_stream_busy, on

import allfold

# Streams that share a hardware queue wait for each other, whatever allfold does.
QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
TWO, FOUR, ARRAYS = Job(2, **QUEUES), Job(4, **QUEUES), Job(2, "arrays", **QUEUES)
LENGTH = 100_000
SHORT, LONG = 0.05, 0.5


def zeros(count):
    tensors = [torch.zeros(LENGTH, device=DEVICE) for _ in range(count)]
    DEVICE_MODULE.synchronize()
    return tensors


def assert_all(tensor, value):
    assert tensor.min() == value == tensor.max(), (
        f"expected {value}: {tensor.unique(return_counts=True)}"
    )


def total(size):
    """The sum of `rank + 1` over the ranks."""
    return size * (size + 1) // 2


@on(TWO, FOUR)
def test_async_calls_come_after_their_stream_and_do_not_wait_for_it(rank, size):
    side = DEVICE_MODULE.Stream()
    for seconds in 0, LONG:
        summed, broadcast, own, part, sent, received = zeros(6)
        gathered, blocks = zeros(size), zeros(size)
        with DEVICE_MODULE.stream(side):
            keep_stream_busy(seconds)
            for tensor in summed, broadcast, own, sent, *blocks:
                tensor.fill_(rank + 1)
            for tensor in part, received, *gathered:
                tensor.fill_(-1)
            works = [
                dist.all_reduce(summed, async_op=True),
                dist.broadcast(broadcast, 1, async_op=True),
                dist.all_gather(gathered, own, async_op=True),
                dist.reduce_scatter(part, blocks, async_op=True),
                dist.isend(sent, (rank + 1) % size),
                dist.irecv(received, (rank - 1) % size),
            ]
        if seconds:
            assert_busy(side)
        for work in works:
            work.wait()
        expected = [total(size), 2, total(size), (rank - 1) % size + 1, *range(1, size + 1)]
        for tensor, value in zip(
            [summed, broadcast, part, received, *gathered], expected, strict=True
        ):
            assert_all(tensor, value)


@on(TWO, FOUR)
def test_blocking_calls_come_after_their_stream_and_before_every_other(rank, size):
    side = DEVICE_MODULE.Stream()
    for stream in [side, DEVICE_MODULE.current_stream()] * 2:
        (summed, own), gathered = zeros(2), zeros(size)
        with DEVICE_MODULE.stream(stream):
            keep_stream_busy(SHORT * (rank == 0))
            dist.all_reduce(summed.fill_(rank + 1))
            keep_stream_busy(SHORT * (rank == 1))
            dist.all_gather(gathered, own.fill_(rank + 1))
        assert_all(gathered[-1], size)
        assert_all(summed, total(size))


@on(TWO)
def test_a_call_does_not_wait_for_later_work_on_its_stream(rank, size):
    side = DEVICE_MODULE.Stream()
    for seconds in 0, 2 * LONG:
        (own,), gathered = zeros(1), zeros(size)
        dist.barrier()
        with DEVICE_MODULE.stream(side):
            work = dist.all_gather(gathered, own.fill_(rank + 1), async_op=True)
            keep_stream_busy(seconds)
        work.wait()
        if seconds:
            assert_busy(side)
        assert_all(gathered[1], 2)


@on(TWO)
def test_a_future_covers_what_its_callbacks_queue(rank, size):
    def halve(future):
        keep_stream_busy(SHORT)
        return future.value()[-1] / 2

    def add_up(future):
        keep_stream_busy(SHORT)
        return dist.all_reduce(future.value() + 1, async_op=True).get_future().wait()[0]

    side = DEVICE_MODULE.Stream()
    for _ in range(2):
        (own,), gathered = zeros(1), zeros(size)
        with DEVICE_MODULE.stream(side):
            keep_stream_busy(SHORT)
            work = dist.all_gather(gathered, own.fill_(4 * rank), async_op=True)
        assert_all(work.get_future().then(halve).then(add_up).wait(), 6)
        assert_all(work.get_future().then(halve).wait(), 2)


@on(TWO)
def test_a_call_that_is_queued_comes_after_the_stream_that_made_it(rank, size):
    side = DEVICE_MODULE.Stream()
    for _ in range(2):
        (summed, own), gathered = zeros(2), zeros(size)
        # Rank 0's line lasts until rank 1 has come.
        time.sleep(SHORT * rank)
        works = [dist.all_reduce(torch.eye(3).to_sparse(), async_op=True)]
        with DEVICE_MODULE.stream(side):
            keep_stream_busy(4 * SHORT)
            works.append(dist.all_reduce(summed.fill_(rank + 1), async_op=True))
            works.append(dist.all_gather(gathered, own.fill_(rank + 1), async_op=True))
        for work in works:
            work.wait()
        assert_all(summed, 3)
        assert_all(gathered[0], 1)


@on(TWO)
def test_the_allocator_cannot_reuse_what_a_call_still_needs(rank, size):
    def ones():
        return torch.ones(LENGTH, device=DEVICE)

    other, side = dist.new_group(), DEVICE_MODULE.Stream()
    for stream in [side, DEVICE_MODULE.current_stream()] * 2:
        whole, (part,) = torch.zeros(size * LENGTH, device=DEVICE), zeros(1)
        # Rank 1 comes only once rank 0 has dropped everything, and filled the free memory.
        if rank == 1:
            dist.barrier(other)
        with DEVICE_MODULE.stream(stream):
            dist.all_gather_into_tensor(whole, ones(), async_op=True)
            dist.reduce_scatter(part, [ones(), ones()], async_op=True)
            dist.all_reduce(ones(), async_op=True)
            dist.all_gather([ones(), ones()], ones(), async_op=True)
            fresh = [torch.full((n * LENGTH,), 7.0, device=DEVICE) for n in [1, 2] * 12]
        DEVICE_MODULE.synchronize()
        if rank == 0:
            dist.barrier(other)
        dist.barrier()
        assert_all(whole, 1)
        assert_all(part, 2)
        assert_all(torch.cat(fresh), 7)


@on(TWO)
def test_calls_let_go_of_their_tensors(rank, size):
    tensors = zeros(size + 2)
    references = [weakref.ref(tensor) for tensor in tensors]
    dist.all_gather(tensors[2:], tensors[0], async_op=True)
    dist.all_reduce(tensors[1], async_op=True).get_future().wait()
    del tensors
    deadline, is_done = time.monotonic() + 5, False
    while not is_done:
        assert time.monotonic() < deadline
        is_done = torch.tensor(all(reference() is None for reference in references))
        dist.all_reduce(is_done, dist.ReduceOp.MIN)


@on(TWO)
def test_conflicts_and_writes_raise_as_on_the_cpu(rank, size):
    other, (data,) = dist.new_group(), zeros(1)
    work = dist.all_reduce(data[::2], async_op=True)
    with pytest.raises(allfold.ConflictError, match="borrowed"):
        dist.all_reduce(data, group=other)
    dist.all_reduce(data[1::2], group=other)
    work.wait()
    with DEVICE_MODULE.stream(DEVICE_MODULE.Stream()):
        dist.all_reduce(data, group=other)
    work = dist.all_reduce(data, async_op=True)
    data.add_(1)
    with pytest.raises(allfold.ConflictError, match="written in place"):
        work.wait()


def array_group(rank, size):
    dist.broadcast_object_list(job := [f"test-{os.getpid()}-{time.monotonic()}"])
    return allfold.Group(rank, size, job[0], timeout=15)


@on(ARRAYS)
def test_the_array_api_takes_tensors_after_their_stream(rank, size):
    group, side = array_group(rank, size), DEVICE_MODULE.Stream()
    for _ in range(2):
        (data,) = zeros(1)
        with DEVICE_MODULE.stream(side):
            keep_stream_busy(SHORT)
            work = group.all_reduce(data.fill_(rank + 1), async_op=True)
        work.wait()
        assert_all(data, 3)
    group.shutdown()


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
@on(ARRAYS, needs_cuda=True)
def test_the_array_api_takes_cupy_arrays_after_their_stream(rank, size):
    import cupy

    group, side = array_group(rank, size), torch.cuda.Stream()
    for seconds in 0, LONG:
        data, whole = cupy.zeros((300, 200), "float32"), cupy.zeros((size, 300, 100), "float32")
        source = cupy.asarray(torch.full((300, 200), rank + 1.0).numpy())
        torch.cuda.synchronize()
        with torch.cuda.stream(side), cupy.cuda.ExternalStream(side.cuda_stream):
            keep_stream_busy(seconds)
            data.data.copy_from_device_async(source.data, data.nbytes)
            work = group.all_reduce(data[:, ::2], async_op=True)
        if seconds:
            assert_busy(side)
        work.wait()
        group.all_gather(data[:, 1::2], out=whole)
        assert (data.get()[:, ::2] == 3).all()
        assert (whole.get()[0] == 1).all() and (whole.get()[1] == 2).all()
    group.shutdown()
