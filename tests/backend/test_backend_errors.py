"""Verdicts as torch's errors, time-outs, aborts and interrupts."""

import os
import pickle
import sys
import time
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
def test_types_that_can_only_be_moved_are_in_the_signature(rank):
    def three(dtype):
        return torch.full((2,), 3.0).to(dtype)

    dist.broadcast(
        same := three(torch.float8_e4m3fn)
        if rank == 0
        else torch.empty(2, dtype=torch.float8_e4m3fn),
        0,
    )
    assert same.float().tolist() == [3, 3]
    data = three([torch.float8_e4m3fn, torch.float8_e5m2][rank])
    for call in (
        lambda group: dist.broadcast(data, 0, group),
        lambda group: dist.all_gather([data.clone(), data.clone()], data, group),
        lambda group: (
            dist.recv(data, 0, group) if rank else dist.send(data, 1, group) or dist.barrier(group)
        ),
    ):
        with pytest.raises(allfold.MismatchError, match="(?s)e4m3.*e5m2|e5m2.*e4m3"):
            call(new_group())


@on_ranks(2)
def test_refusals_name_their_cause_and_keep_the_count(rank: int) -> None:
    data = torch.ones(2)
    refusals: Any = {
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
            dist.all_reduce(data[:1].expand(2))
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
    verdict, *_, as_gloo_says = str(caught.value).splitlines()
    assert "rank 1" in verdict and "monitoredBarrier" not in verdict
    assert "Rank 1 failed to pass monitoredBarrier in 200 ms" in as_gloo_says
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


@pytest.mark.parametrize("open_call", ["all_reduce", "isend", "small isend", "sparse"])
def test_destroy_is_prompt_and_quiet_under_an_exception(open_call):
    @on_ranks(2)
    def run(rank):
        if rank == 1:
            with pytest.raises(allfold.AbortedError) as caught:
                dist.recv(torch.ones(1), 0, tag=1)
            assert caught.value.ranks == [0]
            return
        started = time.monotonic()
        with pytest.raises(ZeroDivisionError):
            try:
                _work = {
                    "all_reduce": lambda: dist.all_reduce(torch.ones(1), async_op=True),
                    "isend": lambda: dist.isend(torch.ones(1 << 20), 1),
                    "small isend": lambda: dist.isend(torch.ones(1), 1),
                    "sparse": lambda: dist.all_reduce(torch.ones(1).to_sparse(), async_op=True),
                }[open_call]()
                raise ZeroDivisionError
            finally:
                dist.destroy_process_group()
        assert time.monotonic() - started < 15

    run()


def test_destroy_waits_for_a_late_peer_when_the_program_ends_well(monkeypatch):
    monkeypatch.setenv("ALLFOLD_SYNC_TIMEOUT", "100ms")
    is_leaving = Flag()

    @on_ranks(2)
    def run(rank):
        data = torch.ones(1)
        if rank == 1:
            is_leaving.wait()
            time.sleep(0.5)
            dist.all_reduce(data)
        else:
            with pytest.raises(SystemExit):
                try:
                    dist.all_reduce(data, async_op=True)
                    is_leaving.set()
                    sys.exit(0)
                finally:
                    dist.destroy_process_group()
        assert data == 2

    run()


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
