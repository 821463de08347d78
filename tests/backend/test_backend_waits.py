"""Waits that must not end a healthy job: time-outs of single calls, idle receives, and signals."""

import signal
import time
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch_ranks import new_group, on_ranks

import allfold
from allfold.torch._routes import member_of
from forked import Flag, signal_once_blocked_in
from time_limits import CALL_TIMEOUT, CALL_TIMEOUT_S

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SHORT, LONG = timedelta(seconds=0.1), CALL_TIMEOUT
LATE_SECONDS = 0.3


def options(kind, timeout, is_async=False):
    made = kind()
    made.timeout, made.asyncOp = timeout, is_async
    return made


def calls_within(timeout):
    def wait(work):
        return work is None or work.wait()

    def all_reduce(tensor, is_async):
        opts = options(c10d.AllreduceOptions, timeout, is_async)
        return lambda group: wait(group.allreduce([tensor], opts))

    return [
        lambda group: wait(group.barrier(options(c10d.BarrierOptions, timeout))),
        lambda group: wait(group.barrier(options(c10d.BarrierOptions, timeout, True))),
        lambda group: group.monitored_barrier(timeout),
        lambda group: group.broadcast(torch.ones(1), 0, timeout).wait(),
        all_reduce(torch.ones(1), False),
        all_reduce(torch.ones(1).to_sparse(), True),
    ]


@on_ranks(2)
def test_a_call_may_wait_longer_than_its_group(rank):
    group = new_group()
    group.set_timeout(SHORT)
    for call in calls_within(LONG):
        time.sleep(LATE_SECONDS * (rank == 0))
        call(group)


gave_up = Flag()


@on_ranks(2)
def test_a_call_may_wait_less_than_its_group(rank):
    calls = calls_within(SHORT)
    groups = [new_group() for _ in calls]
    if rank == 1:
        return gave_up.wait()
    for call, group in zip(calls, groups, strict=True):
        started = time.monotonic()
        with pytest.raises(allfold.LateError) as caught:
            call(group)
        assert caught.value.ranks == [1] and time.monotonic() - started < CALL_TIMEOUT_S / 2
    gave_up.set()


has_run_out = Flag()


@on_ranks(2)
def test_a_call_keeps_its_time_out_when_a_signal_handler_makes_another(rank):
    group, alone = new_group(), new_group([0])
    if rank == 1:
        return has_run_out.wait()

    def blocked():
        group.allreduce([torch.ones(1)], options(c10d.AllreduceOptions, 10 * SHORT))

    signal.signal(signal.SIGUSR1, lambda *_: dist.barrier(alone))
    signal_once_blocked_in(blocked.__name__, signal.SIGUSR1)
    with pytest.raises(allfold.LateError, match="after 1s"):
        blocked()
    has_run_out.set()


has_idled, has_failed = Flag(), Flag()


@on_ranks(2)
def test_a_receive_has_a_deadline_only_while_it_is_waited_for(rank):
    group = new_group()
    if rank == 1:
        has_idled.wait()
        dist.send(torch.ones(1), 0, group)
        return has_failed.wait()
    group.set_timeout(SHORT)
    work = dist.irecv(stop := torch.zeros(1), 1, group)
    time.sleep(LATE_SECONDS)
    assert not work.is_completed()
    has_idled.set()
    while not work.is_completed():
        time.sleep(0.001)
    assert work.wait() and stop == 1
    future = dist.irecv(stop, 1, group).get_future().then(lambda done: done.wait())
    with pytest.raises(RuntimeError, match="LateError"):
        future.wait()
    has_failed.set()


has_timed_out = Flag()


@on_ranks(2)
def test_a_receive_times_out_among_thousands_that_nothing_waits_for(rank):
    group = new_group()
    if rank == 1:
        return has_timed_out.wait()
    group.set_timeout(SHORT)
    works = [dist.irecv(torch.zeros(1), 1, group, tag) for tag in range(4_000)]
    with pytest.raises(allfold.LateError) as caught:
        works[3_500].wait()
    assert caught.value.ranks == [1]
    has_timed_out.set()


def plain():
    dist.all_reduce(data := torch.ones(1))
    return data


def coalesced():
    dist.all_reduce_coalesced(data := [torch.ones(10_000) for _ in range(3)])
    return torch.cat(data)


def sparse():
    dist.all_reduce(data := torch.ones(1).to_sparse())
    return data.to_dense()


def behind_a_sparse_one():
    dist.all_reduce(torch.ones(1).to_sparse(), async_op=True)
    return plain()


@pytest.mark.parametrize("blocked", [plain, coalesced, sparse, behind_a_sparse_one])
def test_a_signal_handlers_collective_comes_after_the_blocked_one(blocked):
    is_in_handler = Flag()

    @on_ranks(2)
    def run(rank):
        def handle(*_):
            is_in_handler.set()
            dist.all_reduce(votes)
            dist.all_reduce(votes, async_op=True).wait()

        votes = torch.full((1,), 100.0)
        if rank == 0:
            signal.signal(signal.SIGUSR1, handle)
            signal_once_blocked_in(blocked.__name__, signal.SIGUSR1)
        else:
            is_in_handler.wait()
        assert (blocked() == 2).all()
        if rank == 1:
            handle()
        assert votes == 400

    run()


@on_ranks()
def test_a_job_may_end_without_sending_its_stop_signal(rank: int) -> None:
    """Rank 0 destroys the group while the others are still at work."""
    stop: Any = rank and dist.irecv(torch.zeros(1), 0)
    while rank > 0 and not stop.is_completed():
        time.sleep(0.001)
    if rank == 1:
        dist.send(torch.ones(1), 2)
    elif rank == 2:
        dist.recv(data := torch.zeros(1), 1)
        assert data == 1
    if rank > 0:
        assert isinstance(stop.exception(), allfold.AbortedError)
        assert member_of(None).error_state.verdict is None
    dist.destroy_process_group()
