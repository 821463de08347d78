"""A backend that wraps one which acts as NCCL does: the host runs ahead of the device."""

import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks

import allfold
import queued_backend
from allfold.torch import confirm
from forked import Flag

QUEUED = queued_backend.NAME


@on_ranks(2, QUEUED)
def test_no_call_waits_for_the_device_until_confirm(rank):
    release, tensors = queued_backend.device.hold(), [torch.ones(2) for _ in range(4)]
    dist.all_reduce(tensors[0])
    work = dist.all_reduce(tensors[1], async_op=True)
    work.wait()
    assert dist.all_reduce(tensors[2], async_op=True).get_future().done()
    (dist.recv if rank else dist.send)(tensors[3].mul_(2 - rank), 1 - rank)
    with pytest.raises(allfold.TimedOutError):
        work.wait(timedelta(milliseconds=20))
    outcome = work.get_future_result()
    assert not (work.is_completed() or outcome.done()) and tensors[0].tolist() == [1, 1]
    release.set()
    confirm()
    assert work.is_completed() and outcome.wait() == 0
    assert torch.stack(tensors).eq(2).all()


LAUNCHED = Flag()


@on_ranks(2, QUEUED)
def test_an_async_call_is_launched_before_its_peer_has_come(rank):
    if rank == 0:
        queued_backend.backends[0].before_call = LAUNCHED.set
    else:
        LAUNCHED.wait()
    dist.all_reduce(data := torch.ones(1), async_op=True)
    confirm()
    assert data == 2


@on_ranks(2, QUEUED)
def test_a_handle_that_was_waited_for_is_not_kept(rank):
    """It would keep its tensors, and FSDP2's memory would grow as the host runs ahead."""
    release = queued_backend.device.hold()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    inner = weakref.ref(work.work)
    work.wait()
    del work
    assert inner() is None
    release.set()


@on_ranks(backend=QUEUED)
def test_a_batch_of_sends_and_receives_runs_together(rank):
    taken = torch.zeros(2)
    operations = [
        dist.P2POp(dist.isend, torch.full([2], float(rank)), (rank + 1) % 3),
        dist.P2POp(dist.irecv, taken, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    confirm()
    assert taken.tolist() == [(rank - 1) % 3] * 2


def capture(data):
    graph = torch.cpu.CPUGraph()
    graph.capture_begin()
    dist.all_reduce(data)
    dist.all_reduce(data, async_op=True).wait()
    # Long enough for a poll, which would spoil the capture.
    threading.Event().wait(0.1)
    graph.capture_end()
    return graph


@on_ranks(2, QUEUED)
def test_captured_calls_run_at_each_replay(rank):
    release = queued_backend.device.hold()
    dist.all_reduce(data := torch.ones(1))
    graph = capture(data)
    release.set()
    confirm()
    assert data == 2
    for _ in range(2):
        graph.replay()
    confirm()
    assert data == 32


FAILED = Flag()


@on_ranks(2, QUEUED)
def test_a_replay_has_a_deadline(rank):
    graph = capture(torch.ones(1))
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if rank == 0:
        graph.replay()
        queued_backend.device.synchronize()
        FAILED.set()
    FAILED.wait()
    with pytest.raises(allfold.LateError) as raised:
        confirm()
    assert raised.value.ranks == [1]
    with pytest.raises(allfold.LateError):
        graph.replay()


@on_ranks(2, QUEUED)
def test_a_receive_whose_sender_never_comes(rank):
    confirm()
    if rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        dist.recv(torch.ones(1), 1)
    with pytest.raises(allfold.LateError, match="has not done its part of recv") as raised:
        assert queued_backend.backends[0].is_aborted.wait()
        confirm()
    assert raised.value.ranks == [1]
