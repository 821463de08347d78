"""Refusals, verdicts and interrupts."""

import os
import pickle
import signal
from typing import Any

import numpy as np
import pytest

import allfold
from allfold import Group
from forked import Flag, on_array_ranks, press_ctrl_c_once_blocked_in


@on_array_ranks(2)
def test_a_group_goes_on_after_all_have_refused(group: Group) -> None:
    data = np.ones(4)
    frozen = np.ones(4)
    frozen.flags.writeable = False
    calls: Any = group
    refusals: dict[str, Any] = {
        "not list": lambda: calls.all_reduce([1.0]),
        "not None": lambda: calls.all_reduce(None),
        "the op must be .* not 'mean'": lambda: calls.all_reduce(data, "mean"),
        "read-only": lambda: calls.all_reduce(frozen),
        "Python objects": lambda: calls.broadcast(np.array([None])),
        "byte order": lambda: calls.all_reduce(data.astype(data.dtype.newbyteorder())),
        "holds f64, but the output i64": lambda: calls.all_reduce(data, out=np.ones(4, "i8")),
        "overlap": lambda: calls.all_reduce(data[:3], out=data[1:]),
        "root must be .* not -1": lambda: calls.broadcast(data, -1),
        "root is 2": lambda: calls.broadcast(data, 2),
        "add up to 3": lambda: calls.all_gather(data, counts=[1, 2]),
        "complex": lambda: calls.all_reduce(np.ones(1, "F"), "min"),
        r"barrier #\d+ .*Stream, not str": lambda: calls.barrier(stream="default"),
        "send .*Stream, not Group": lambda: calls.send(data, 0, stream=group),
        "no rank 5": lambda: calls.send(data, 5),
        "recv was refused": lambda: calls.recv(frozen),
    }
    for message, call in refusals.items():
        with pytest.raises(allfold.InvalidError, match=message):
            call()
    group.all_reduce(data)
    assert data.tolist() == [2] * 4


@on_array_ranks()
def test_a_lone_refusal_is_a_mismatch(group: Group) -> None:
    if group.rank == 2:
        with pytest.raises(ValueError, match="all_reduce #1 .* was refused"):
            group.all_reduce("text")
    with pytest.raises(allfold.MismatchError, match="refused before it began") as caught:
        group.all_reduce(np.ones(1))
    assert caught.value.ranks == [2]


@on_array_ranks()
def test_shapes_must_agree(group: Group) -> None:
    group.all_reduce(np.ones([(2, 3), (1, 2, 3), (2, 1, 3)][group.rank]))
    with pytest.raises(allfold.MismatchError, match=r"rank 1 .*shape \[3, 2\]") as caught:
        group.all_reduce(np.ones((3, 2) if group.rank == 1 else (2, 3)))
    pickled = pickle.dumps(caught.value)
    assert pickle.loads(pickled).ranks == [1] and b"_errors" not in pickled


@on_array_ranks(ends={1: 9})
def test_a_dead_rank_is_named(group: Group) -> None:
    group.barrier()
    if group.rank == 1:
        os._exit(9)
    with pytest.raises(allfold.DeadError) as caught:
        group.barrier()
    assert caught.value.ranks == [1]


was_late = Flag()


@on_array_ranks(2)
def test_a_late_rank_is_named(group: Group) -> None:
    if group.rank == 1:
        return was_late.wait()
    work = group.barrier(async_op=True)
    with pytest.raises(allfold.TimedOutError, match="waiting for rank 1"):
        work.wait(0.01)
    group.set_timeout(0.1)
    with pytest.raises(allfold.LateError) as caught:
        work.wait()
    assert caught.value.ranks == [1]
    was_late.set()


@on_array_ranks(2)
def test_abort_gives_its_reason(group: Group) -> None:
    if group.rank == 0:
        group.abort("the loss is NaN")
    with pytest.raises(allfold.AbortedError, match="the loss is NaN"):
        group.barrier()


wait_was_interrupted, call_was_interrupted = Flag(), Flag()


@on_array_ranks(2)
def test_ctrl_c_ends_a_wait_and_aborts_a_blocking_call(group: Group) -> None:
    data = np.ones(1)
    if group.rank == 1:
        wait_was_interrupted.wait()
        group.all_reduce(data)
        call_was_interrupted.wait()
        with pytest.raises(allfold.AbortedError, match="rank 0 .* was interrupted"):
            group.recv(data, 0)
        return
    work = group.all_reduce(data, async_op=True)
    press_ctrl_c_once_blocked_in("wait")
    with pytest.raises(KeyboardInterrupt):
        work.wait()
    wait_was_interrupted.set()
    work.wait()
    assert data[0] == 2
    press_ctrl_c_once_blocked_in("barrier")
    with pytest.raises(KeyboardInterrupt):
        group.barrier()
    call_was_interrupted.set()


@on_array_ranks(2)
def test_a_forked_child_cannot_call(group: Group) -> None:
    if (child := os.fork()) == 0:
        try:
            group.barrier()
        except allfold.InvalidError as error:
            os._exit(0 if "forked child" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    group.barrier()


has_conflicted = Flag()


@on_array_ranks(2)
def test_a_blocking_call_borrows_its_array_until_it_returns(group: Group) -> None:
    alone, data = Group(0, 1, f"alone-{os.getpid()}", name="alone"), np.ones(4)

    def use_the_array(*_: object) -> None:
        with pytest.raises(allfold.ConflictError, match="by a blocking all_reduce"):
            alone.all_reduce(data[1:])
        has_conflicted.set()

    if group.rank == 0:
        press_ctrl_c_once_blocked_in("all_reduce")
        signal.signal(signal.SIGINT, use_the_array)
    else:
        has_conflicted.wait()
    group.all_reduce(data)
    alone.all_reduce(data)
    assert data.tolist() == [2] * 4
