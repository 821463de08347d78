"""Futures and their callbacks: async calls never block, and yet all ranks number them alike."""

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import needs_python_backends, new_group, on_ranks

import allfold
from forked import Flag, press_ctrl_c_once_blocked_in

MOMENT = timedelta(seconds=0.05)


def start(tensor: torch.Tensor, group: Any = None) -> Any:
    return dist.all_reduce(tensor, group=group, async_op=True)


def with_rank_0_ahead(rank: int, make_calls: Callable[[], Any]) -> Any:
    """Rank 1 begins only when rank 0's calls have returned, so none of those may block."""
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    made = make_calls()
    if rank == 0:
        dist.send(torch.ones(1), 1)
    return made


def hooked_model(hook: Callable[..., Any]) -> DistributedDataParallel:
    """It has a bucket for each of its parameters, and has taken the steps that arrange those."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(n, n + 1, bias=False) for n in range(2, 8)))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-6)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    model.register_comm_hook(None, hook)
    model.zero_grad()
    return model


def futures_hold_up_no_call(rank: int) -> None:
    def make_calls() -> list[Any]:
        bare = start(torch.ones(1)).get_future()
        halved = start(torch.ones(1)).get_future().then(lambda done: [done.value()[0] / 2])
        return [bare, halved, start(torch.ones(1)).get_future()]

    assert [future.wait()[0] for future in with_rank_0_ahead(rank, make_calls)] == [2, 1, 2]


def a_callback_may_wait_for_a_later_call(rank: int) -> None:
    has_met = threading.Event()
    future = with_rank_0_ahead(
        rank, lambda: start(torch.ones(1)).get_future().then(lambda _: rank or has_met.wait())
    )
    dist.all_reduce(torch.ones(1))
    has_met.set()
    assert future.wait()


def a_sparse_all_reduce_holds_up_no_call(rank: int) -> None:
    tensors = [torch.eye(2).to_sparse(), torch.eye(2), torch.eye(2).to_sparse()]
    works = with_rank_0_ahead(rank, lambda: [start(tensor) for tensor in tensors])
    dist.all_reduce(last := torch.eye(2))
    assert all(work.wait() for work in works)
    assert all(tensor.to_dense().equal(2 * torch.eye(2)) for tensor in [*tensors, last])


def a_hook_holds_up_no_bucket(rank: int) -> None:
    def hook(_, bucket):
        if rank == 1 and bucket.index() == 0:
            dist.recv(torch.ones(1), 0)
        future = start(bucket.buffer().fill_(1)).get_future().then(lambda done: done.value()[0])
        if rank == 0 and bucket.is_last():
            dist.send(torch.ones(1), 1)
        return future

    model = hooked_model(hook)
    model(torch.ones(2)).sum().backward()
    assert all((parameter.grad == 2).all() for parameter in model.parameters())


@on_ranks(2)
def test_a_hooks_own_calls_come_before_its_callbacks(rank: int) -> None:
    def hook(_, bucket):
        first = start(bucket.buffer().fill_(1)).get_future()
        time.sleep(0.005 * rank)
        second = start(torch.ones(1)).get_future()

        def finish(done: Any) -> Any:
            if bucket.is_last():
                dist.all_reduce(torch.ones(2))
            return done.value()[0] * second.wait()[0]

        return first.then(finish)

    model = hooked_model(hook)
    model(torch.ones(2)).sum().backward()
    assert all((parameter.grad == 4).all() for parameter in model.parameters())


@pytest.mark.parametrize("backend", ["gloo", "allfold"])
@pytest.mark.parametrize(
    "program",
    [
        futures_hold_up_no_call,
        a_callback_may_wait_for_a_later_call,
        a_sparse_all_reduce_holds_up_no_call,
        a_hook_holds_up_no_bucket,
    ],
)
def test_what_runs_on_gloo(program: Callable[[int], None], backend: str) -> None:
    on_ranks(2, backend)(program)()


@pytest.mark.parametrize(
    "backend", ["allfold", pytest.param("cpu:allfold,cuda:gloo", marks=needs_python_backends)]
)
def test_a_hooks_callbacks_come_before_the_next_bucket(backend: str) -> None:
    def again(done: Any) -> Any:
        time.sleep(0.002 * dist.get_rank())
        future = start(done.value().repeat(2)).get_future()
        return future.then(lambda done: done.value()[0].chunk(2)[0]).wait()

    def hook(_, bucket):
        time.sleep(0.003 * ((bucket.index() + dist.get_rank()) % 3))
        future = start(bucket.buffer().fill_(1)).get_future()
        return future.then(lambda done: done.value()[0]).then(again).then(again)

    def train(rank: int) -> None:
        model = hooked_model(hook)
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            assert all((parameter.grad == 27).all() for parameter in model.parameters())

    on_ranks(3, backend)(train)()


has_asked = Flag()


@on_ranks(2)
def test_a_callback_may_wait_for_another_future(rank: int) -> None:
    other = new_group()
    if rank == 1:
        has_asked.wait()
    first, second = start(torch.ones(1)).get_future(), start(torch.ones(1), other).get_future()
    both = [first.then(lambda _: second.wait()), second.then(lambda _: first.wait())]
    has_asked.set()
    assert [future.wait()[0] for future in both] == [2, 2]


was_late = Flag()


@on_ranks(2)
def test_queued_calls_time_out_and_fail(rank: int) -> None:
    if rank == 1:
        return was_late.wait()
    works = [start(torch.eye(2).to_sparse()), start(torch.ones(1))]
    future = works[1].get_future()
    for work in works:
        assert not work.is_completed()
        with pytest.raises(allfold.TimedOutError, match='all_reduce on group "world"'):
            work.wait(MOMENT)
    world: Any = dist.group.WORLD
    for wait in lambda: world.monitored_barrier(MOMENT), works[0].wait, works[1].wait, future.wait:
        with pytest.raises(RuntimeError, match="rank 1 .* has not entered"):
            wait()
    was_late.set()


@on_ranks(2)
def test_destroying_a_group_lets_its_queue_drain(rank: int) -> None:
    tensors = [torch.eye(2).to_sparse(), torch.eye(2)]
    with_rank_0_ahead(rank, lambda: [start(tensor) for tensor in tensors])
    dist.destroy_process_group()
    assert all(tensor.to_dense().equal(2 * torch.eye(2)) for tensor in tensors)


was_interrupted = Flag()


@needs_python_backends
@on_ranks(2)
def test_ctrl_c_ends_the_wait_for_a_future(rank: int) -> None:
    if rank == 1:
        was_interrupted.wait()
    future = start(torch.ones(1)).get_future()
    if rank == 0:
        press_ctrl_c_once_blocked_in("wait_for_call")
        with pytest.raises(KeyboardInterrupt):
            future.wait()
        was_interrupted.set()
    assert future.wait()[0] == 2


is_about_to_refuse = Flag()


@on_ranks(2, ends={1: 9})
def test_a_refusal_behind_queued_calls_ends_when_a_peer_dies(rank):
    if rank == 1:
        is_about_to_refuse.wait()
        os._exit(9)
    work = start(torch.eye(2).to_sparse())
    is_about_to_refuse.set()
    with pytest.raises(allfold.Error):
        dist.group.WORLD.allreduce([torch.ones(1), torch.ones(1)])
    with pytest.raises(allfold.DeadError, match="rank 1 .* died"):
        work.wait()
