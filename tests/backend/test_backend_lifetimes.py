"""Tensors live as long as their calls and no longer, whatever the program does meanwhile."""

import gc
import signal
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from test_backend_collectives import Wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch_ranks import on_ranks

import allfold
from forked import signal_once_blocked_in


@on_ranks(2)
def test_a_call_keeps_the_storage_that_its_tensor_gave_up(rank):
    side, data = dist.new_group(), torch.ones(100_000)
    if rank == 1:
        dist.barrier(side)
        dist.all_reduce(data)
        assert (data == 2).all()
        return
    storage = StorageWeakRef(data.untyped_storage())
    work = dist.all_reduce(data, async_op=True)
    data.data = torch.zeros(3)
    gc.collect()
    assert not storage.expired()
    dist.barrier(side)
    work.wait()


@on_ranks(2)
def test_resizing_before_the_wait_raises(rank):
    data = torch.ones(1)
    work = dist.all_reduce(data, async_op=True)
    while data[-1] != 2:
        time.sleep(0.001)
    data.untyped_storage().resize_(0)
    with pytest.raises(allfold.ConflictError, match="resized"):
        work.wait()


@on_ranks(2)
def test_calls_seen_through_futures_let_go_of_their_tensors(rank):
    tensors = []
    for _ in range(50):
        data = torch.ones(100_000)
        tensors.append(weakref.ref(data))
        dist.all_reduce(data, async_op=True).get_future().wait()
    gc.collect()
    assert sum(tensor() is not None for tensor in tensors) < 10


@on_ranks(2)
def test_calls_on_one_wrapper_keep_their_order_or_conflict(rank):
    other, data = dist.new_group(), Wrapper(torch.ones(100_000))
    time.sleep(0.1 * rank)
    work = dist.all_reduce(data, async_op=True)
    with pytest.raises(allfold.ConflictError):
        dist.all_reduce(data, group=other)
    dist.all_reduce(data)
    work.wait()
    assert (data.wrapped == 4).all()


@on_ranks(2)
def test_rows_that_do_not_split_evenly_are_refused(rank):
    with pytest.raises(dist.DistBackendError, match="3 rows do not split evenly over 2 ranks"):
        dist.all_to_all_single(torch.zeros(3, 2), torch.ones(3, 2))
    dist.barrier()


@on_ranks(2)
def test_a_signal_handler_may_destroy_the_group_during_a_call(rank):
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="during a blocking call"):
            dist.recv(torch.ones(1), 0)
        return
    signal.signal(signal.SIGUSR1, lambda *_: dist.destroy_process_group())
    signal_once_blocked_in("allreduce", signal.SIGUSR1)
    with pytest.raises(dist.DistBackendError, match="during a blocking call"):
        dist.all_reduce(torch.ones(1))
