"""Conflicts between calls, and writes under a call."""

import time
import weakref
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch_ranks import new_group, on_ranks

import allfold
from time_limits import CALL_TIMEOUT_S


def start(tensor: torch.Tensor, group: Any = None) -> Any:
    return dist.all_reduce(tensor, group=group, async_op=True)


@on_ranks(2)
def test_a_borrow_holds_until_the_program_has_seen_the_end(rank: int) -> None:
    other, data = new_group(), torch.ones(8)

    def poll(work: Any) -> None:
        while not work.is_completed():
            pass

    for see in poll, lambda w: w.wait(), lambda w: w.get_future().wait(), lambda _: dist.barrier():
        work = start(data.fill_(1)[::2])
        while data[6] != 2:
            time.sleep(0.001)
        with pytest.raises(allfold.ConflictError, match=r'all_reduce #\d on group "world"'):
            dist.all_reduce(torch.from_numpy(data.numpy()), group=other)
        with pytest.raises(dist.DistBackendError, match="borrowed"):
            dist.isend(data, 1 - rank, other)
        dist.all_reduce(data[1::2], group=other)
        see(work)
        dist.all_reduce(data, group=other)
        assert data.tolist() == [4] * 8


@on_ranks(2)
def test_calls_that_only_read_share_a_tensor(rank: int) -> None:
    data = torch.full((100_000,), rank + 1.0)
    works: Any = [
        dist.broadcast(data if rank == 0 else data.clone(), 0, group, async_op=True)
        for group in [None, new_group()]
    ]
    for work in works:
        assert work.wait() and (work.result()[0] == 1).all()


@on_ranks(2)
def test_one_groups_calls_keep_their_order_also_on_lists(rank: int) -> None:
    data, rooms = torch.ones(100_000), [torch.zeros(100_000) for _ in range(2)]
    start(data)
    dist.all_gather(rooms, data, async_op=True)
    start(rooms[1])
    dist.reduce_scatter(data, rooms, async_op=True)
    dist.barrier()
    assert (data == [4, 8][rank]).all()


@on_ranks(2)
def test_a_dropped_call_lets_go_of_its_tensor(rank: int) -> None:
    other, data = new_group(), torch.ones(2)
    start(data)
    tensor = weakref.ref(data)
    del data
    deadline = time.monotonic() + CALL_TIMEOUT_S
    while True:
        is_done = torch.tensor(tensor() is None)
        dist.all_reduce(is_done, dist.ReduceOp.MIN, other)
        if is_done:
            break
        assert time.monotonic() < deadline


@on_ranks(2)
def test_a_write_under_a_call_raises_at_the_wait(rank: int) -> None:
    work = start(data := torch.ones(2, 4))
    data[1].add_(1)
    dist.barrier()
    with pytest.raises(allfold.ConflictError, match="written in place while all_reduce #1"):
        work.wait()
    sending: Any = dist.isend(data, 1 - rank)
    data.zero_()
    with pytest.raises(dist.DistBackendError, match="written in place while send"):
        sending.wait()
    dist.recv(data, 1 - rank)


@on_ranks(2)
def test_legitimate_writes_raise_nothing(rank: int) -> None:
    data = torch.ones(2, 4)
    for used, neighbour in (data[0], data[1]), (data[:, ::2], data[:, 1::2]):
        work = start(used)
        neighbour.add_(1)
        work.wait()
    work = start(data)
    data.unsqueeze_(0)
    work.wait()
    work, later = start(data), start(torch.ones(1))
    later.wait()
    data.add_(1)
    work.wait()
    work = start(data)
    work.get_future().then(lambda done: done.value()[0].div_(2)).wait()
    work.wait()


@on_ranks(2)
def test_another_views_change_of_shape_counts_as_in_autograd_and_the_error_says_so(
    rank: int,
) -> None:
    data = torch.ones(8)
    loss = (data * torch.ones(8, requires_grad=True)).sum()
    work = start(data)
    data.view(2, 4).unsqueeze(0)
    work.wait()
    work = start(data)
    data.view(2, 4).unsqueeze_(0)
    with pytest.raises(allfold.ConflictError, match="use the form without the underscore"):
        work.wait()
    assert data.tolist() == [4] * 8
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_a_later_call_ends_the_borrow_of_a_receive_whose_message_has_come(rank):
    other, data = new_group(), torch.ones(2)
    for _ in range(100):
        _work = dist.irecv(data, 1) if rank == 0 else None
        dist.barrier(other)
        if rank == 1:
            dist.send(torch.ones(2), 0)
        dist.barrier()
        dist.all_reduce(data, group=other)


@on_ranks(2)
def test_a_sparse_all_reduce_ends_earlier_borrows(rank):
    other, data = new_group(), torch.ones(2)
    _work = start(data)
    dist.all_reduce(torch.eye(2).to_sparse())
    dist.all_reduce(data, group=other)
    assert data.tolist() == [4, 4]


@on_ranks(2)
def test_a_wait_ends_the_borrow_while_a_futures_thread_is_ending_it_too(rank):
    other, flat = new_group(), torch.zeros(8)
    # Checking this tensor for writes hands the GIL to the other thread.
    part = flat[:4].as_subclass(type("Slow", (torch.Tensor,), {"stride": slow_stride}))
    for _ in range(20):
        work = start(part)
        flat[4:].add_(1)
        work.get_future()
        time.sleep(0.002)
        work.wait()
        dist.all_reduce(flat[:4], group=other)


def slow_stride(tensor):
    time.sleep(0.005)
    return torch.Tensor.stride(tensor)
