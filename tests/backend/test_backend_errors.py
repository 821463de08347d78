"""Verdicts as torch's errors, time-outs, aborts and interrupts."""

import os
import pickle
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group
from torch_ranks import new_group, on_ranks

import allfold
from forked import Flag, press_ctrl_c_once_blocked_in

MOMENT = timedelta(seconds=0.2)


@on_ranks()
def test_shapes_are_in_the_signature(rank: int) -> None:
    dist.all_reduce(torch.ones([(), (1,), (1, 1)][rank]))
    dist.broadcast(torch.ones([(6,), (2, 3), (3, 2)][rank]), 0)
    data = torch.ones((3, 2) if rank == 2 else (2, 3))
    rooms = [data.clone() for _ in range(3)]
    calls: Any = [
        lambda group: dist.all_reduce(data, group=group),
        lambda group: dist.all_reduce(data, group=group, async_op=True).wait(),
        lambda group: dist.all_gather(rooms, data, group),
        lambda group: dist.reduce_scatter(data, rooms, group=group),
    ]
    for call in calls:
        with pytest.raises(allfold.MismatchError, match=r"rank 2 .*shape \[3, 2\]") as caught:
            call(new_group())
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, dist.DistBackendError) and error.ranks == [2]  # type: ignore[attr-defined]


@on_ranks(2)
def test_refusals_name_their_cause_and_keep_the_count(rank: int) -> None:
    data = torch.ones(2)
    refusals: Any = {
        "only CPU and CUDA tensors, and this one is on meta": lambda: dist.all_reduce(
            data.to("meta")
        ),
        "has 1 tensors, but the group has 2": lambda: dist.all_gather([data], data),
        "layout is torch.sparse_coo": lambda: dist.broadcast(data.to_sparse(), 0),
        "overlap each other": lambda: dist.all_reduce(data[:1].expand(2)),
        "f32": lambda: dist.all_reduce(data, dist.ReduceOp.BAND),
    }
    for message, call in refusals.items():
        with pytest.raises(allfold.InvalidError, match=message):
            call()
    dist.all_reduce(data)
    if rank == 0:
        with pytest.raises(ValueError, match="was refused"):
            dist.all_reduce(data.to("meta"))
    with pytest.raises(allfold.MismatchError, match="refused before it began"):
        dist.all_reduce(data)


has_started = Flag()


@on_ranks(2, ends={1: 9})
def test_a_dead_rank_fails_waits_futures_and_ddp(rank: int) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    other, loss = new_group(), model(torch.ones(2)).sum()
    if rank == 1:
        has_started.wait()
        os._exit(9)
    work: Any = dist.all_reduce(torch.ones(1), group=other, async_op=True)
    future = work.get_future()
    has_started.set()
    for wait in loss.backward, future.wait:
        with pytest.raises(RuntimeError, match="rank 1 .* died"):
            wait()
    with pytest.raises(allfold.DeadError) as caught:
        work.wait()
    assert caught.value.ranks == [1] and not work.is_success()


timed_out, was_late = Flag(), Flag()


@on_ranks(2)
def test_time_outs(rank: int) -> None:
    groups: Any = [new_group(), new_group()]
    if rank == 1:
        timed_out.wait()
        dist.barrier()
        return was_late.wait()
    work: Any = dist.barrier(async_op=True)
    with pytest.raises(allfold.TimedOutError, match="waiting for rank 1"):
        work.wait(MOMENT)
    timed_out.set()
    work.wait()
    groups[0].set_timeout(MOMENT)
    for call in groups[0].barrier().wait, lambda: groups[1].monitored_barrier(MOMENT):
        with pytest.raises(allfold.LateError, match="rank 1 .* has not entered") as caught:
            call()
        assert caught.value.ranks == [1] and isinstance(caught.value, dist.DistBackendError)
    assert "Rank 1 failed to pass monitoredBarrier in 200 ms" in str(caught.value)
    was_late.set()


@on_ranks(2)
def test_abort_fails_the_peers_and_only_that_group(rank: int) -> None:
    group = new_group()
    if rank == 0:
        _abort_process_group(group)
    else:
        with pytest.raises(allfold.AbortedError) as caught:
            dist.barrier(group)
        assert caught.value.ranks == [0]
    dist.barrier()


has_sent = Flag()


@on_ranks(2)
def test_destroy_reports_a_mismatch_that_no_call_did(rank: int) -> None:
    if rank == 0:
        dist.send(torch.ones(2), 1)
        has_sent.set()
        with pytest.raises(allfold.MismatchError):
            dist.destroy_process_group()
    else:
        has_sent.wait()
        with pytest.raises(allfold.MismatchError):
            dist.recv(torch.ones(3), 0)


was_interrupted = Flag()


@on_ranks(2)
def test_ctrl_c(rank: int) -> None:
    if rank == 0:
        press_ctrl_c_once_blocked_in("allreduce")
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1))
        was_interrupted.set()
    else:
        was_interrupted.wait()
        with pytest.raises(allfold.AbortedError, match="rank 0 .* was interrupted"):
            dist.recv(torch.ones(1), 0)
