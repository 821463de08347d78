"""What each call computes, on each kind of array."""

import array
import ctypes
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allfold
from allfold import Group
from forked import on_array_ranks

COUNTS = [1, 0, 3]
STARTS = [0, 1, 1, 4]


def of(rank: int, length: int, dtype: Any = "f4") -> Any:
    return (np.arange(length) % 7 + rank + 1).astype(dtype)


def total(length: int, dtype: Any = "f4") -> Any:
    return of(0, length, dtype) + of(1, length, dtype) + of(2, length, dtype)


def both_ways(call: Any) -> Any:
    """Yields the call as a blocking one, and then as an async one that is waited for."""
    yield call
    yield lambda *args, **kwargs: call(*args, async_op=True, **kwargs).wait()


@on_array_ranks()
def test_all_reduce_takes_every_dtype_and_size(group: Group) -> None:
    for dtype in "?bBhHiIlLqQefdFD":
        for length in [0, 1, 1000, 100_001]:
            for all_reduce in both_ways(group.all_reduce):
                data, out = of(group.rank, length, dtype), np.empty(length, dtype)
                all_reduce(data, out=out)
                assert_array_equal(data, of(group.rank, length, dtype))
                all_reduce(data)
                assert_array_equal(out, total(length, dtype))
                assert_array_equal(data, out)


@on_array_ranks()
def test_every_op(group: Group) -> None:
    expected: Any = {"sum": 15, "avg": 5, "product": 105, "min": 3, "max": 7}
    for op, result in (expected | {"and": 1, "or": 7, "xor": 1}).items():
        data = np.array([3 + 2 * group.rank])
        group.all_reduce(data, op)
        assert data[0] == result, op
    data = np.ones(1)
    group.all_reduce(data, ("premul_sum", 10.0**group.rank))
    assert data[0] == 111


@on_array_ranks()
def test_rooted_calls(group: Group) -> None:
    rank, is_root = group.rank, group.rank == 1
    for reduce in both_ways(group.reduce):
        data = of(rank, 5)
        reduce(data, "sum", 1)
        assert_array_equal(data, total(5) if is_root else of(rank, 5))
    for broadcast in both_ways(group.broadcast):
        data, out = of(rank, 5), np.empty(5, "f4")
        broadcast(data if is_root else None, 1, out=out)
        broadcast(data, 1)
        assert_array_equal([data, out], [of(1, 5)] * 2)
    for gather in both_ways(group.gather):
        out = np.zeros(4, "i8")
        gather(np.full(COUNTS[rank], rank + 1), 1, out=out if is_root else None, counts=COUNTS)
        assert out.tolist() == ([1, 3, 3, 3] if is_root else [0] * 4)
    for scatter in both_ways(group.scatter):
        data = np.arange(6) if is_root else np.zeros(2, "i8")
        scatter(data, 1)
        assert data.tolist() == [[0, 1], list(range(6)), [4, 5]][rank]


@on_array_ranks()
def test_calls_on_blocks(group: Group) -> None:
    out: Any
    rank, own = group.rank, slice(STARTS[group.rank], STARTS[group.rank + 1])
    for all_gather in both_ways(group.all_gather):
        data, out = np.zeros(4, "i8"), np.zeros((3, 2), "i8")
        data[own] = rank + 1
        all_gather(data, counts=COUNTS)
        all_gather(np.full(2, rank), out=out)
        assert (data.tolist(), out.tolist()) == ([1, 3, 3, 3], [[0, 0], [1, 1], [2, 2]])
    for reduce_scatter in both_ways(group.reduce_scatter):
        data, expected, out = of(rank, 4), of(rank, 4), np.empty(2, "f4")
        reduce_scatter(data, counts=COUNTS)
        reduce_scatter(of(rank, 6), out=out)
        expected[own] = total(4)[own]
        assert_array_equal(data, expected)
        assert_array_equal(out, total(6)[2 * rank : 2 * rank + 2])
    for all_to_all in both_ways(group.all_to_all):
        data, out = np.arange(3) + 10 * rank, np.empty(3 * COUNTS[rank], "i8")
        all_to_all(data)
        all_to_all(np.full(4, rank), out=out, counts=COUNTS, out_counts=[COUNTS[rank]] * 3)
        assert data.tolist() == [rank, 10 + rank, 20 + rank]
        assert_array_equal(out, np.repeat([0, 1, 2], COUNTS[rank]))


@on_array_ranks()
def test_elements_pair_up_by_index_whatever_the_strides(group: Group) -> None:
    for all_reduce in both_ways(group.all_reduce):
        whole = np.full((300, 400), -1.0)
        view = [whole[:100, :200], whole[:200, :100].T, whole[299:199:-1, ::-2]][group.rank]
        view[...] = values = np.arange(20_000.0).reshape(100, 200)
        all_reduce(view)
        assert_array_equal(view, 3 * values)
        assert (whole == -1).sum() == whole.size - view.size


class OnlyDLPack:
    def __init__(self, array: Any) -> None:
        self.__dlpack__ = array.__dlpack__


class OldDLPack:
    def __init__(self, array: Any) -> None:
        self.__dlpack__ = lambda: array.__dlpack__()


@on_array_ranks()
def test_other_kinds_of_array(group: Group) -> None:
    wrappers: Any = [OnlyDLPack, OldDLPack, memoryview]
    for wrap in wrappers:
        data = np.ones(6)
        group.all_reduce(wrap(data[::2]), async_op=True).wait()
        assert data.tolist() == [3, 1] * 3
    numbers = array.array("i", [group.rank])
    group.all_reduce(numbers)
    assert numbers[0] == 3
    row = ctypes.c_double * 2
    group.all_reduce(table := (row * 2)(row(1, 2), row(3, 4)))
    assert list(table[1]) == [9, 12]
    for broadcast in both_ways(group.broadcast):
        text = b"read-only" if group.rank == 0 else bytearray(9)
        broadcast(text)
        assert text == b"read-only"
    records = np.zeros(3, [("Odd", "i2"), ("at", "f8", 2)])
    records[group.rank] = group.rank, 0.5
    group.all_gather(records)
    assert records["Odd"].tolist() == [0, 1, 2] and (records["at"] == 0.5).all()


@on_array_ranks()
def test_group_memory(group: Group) -> None:
    whole = group.alloc((4, 50_000), "f8")
    assert whole.shape == (4, 50_000) and not whole.any()
    for all_reduce in both_ways(group.all_reduce):
        for view in whole, whole[1], whole[2, :3], whole[:, ::2]:
            whole[...] = 1
            all_reduce(view)
            assert (view == 3).all() and whole.sum() == whole.size + 2 * view.size
    assert group.alloc(0).shape == (0,)
    with pytest.raises(allfold.InvalidError, match="negative"):
        group.alloc((2, -1))
    with pytest.raises(allfold.InvalidError, match="objects"):
        group.alloc(2, object)


@on_array_ranks()
def test_sends_and_subgroups(group: Group) -> None:
    data = np.zeros(100_000)
    sending = group.send(np.full(100_000, group.rank + 0.5), (group.rank + 1) % 3, 7, async_op=True)
    assert group.recv(data, tag=7) == (group.rank - 1) % 3
    sending.wait()
    assert (data == (group.rank - 1) % 3 + 0.5).all()
    if group.rank != 1:
        pair = group.subgroup("pair", [2, 0])
        assert (pair.name, pair.size, pair.rank) == ("pair", 2, int(group.rank == 0))
        receiving = pair.recv(data[:1], async_op=True)
        pair.send(np.ones(1), 1 - pair.rank)
        receiving.wait()
        assert (receiving.source, data[0]) == (1 - pair.rank, 1)


@on_array_ranks()
def test_an_array_is_read_alike_before_and_after_its_type_is_known(group):
    """Blocking calls read a NumPy array's own fields, once they have seen its type."""
    for view in [
        lambda it: it,
        lambda it: it[::-2],
        lambda it: it.reshape(3, 4).T,
        lambda it: it[5:6].reshape(()),
        lambda it: it[:0],
        lambda it: it.view(np.recarray),
    ]:
        data = of(group.rank, 12, "i2")
        group.all_reduce(view(data))
        assert_array_equal(view(data), view(total(12, "i2")))
        assert (data != of(group.rank, 12, "i2")).sum() == view(data).size
    locked = of(group.rank, 12, "i2")
    locked.flags.writeable = False
    warning, _ = np.broadcast_arrays(of(0, 1, "i2"), np.zeros((1, 1)))
    for refused, cause in (locked, "read-only"), (warning, "read-only"), (of(0, 2, ">i2"), "order"):
        with pytest.raises(allfold.InvalidError, match=cause):
            group.all_reduce(refused)
    with pytest.raises(allfold.InvalidError, match="the input holds i16, but the output u16"):
        group.all_reduce(locked, out=np.zeros(12, "u2"))
    group.all_reduce(locked, out=(out := np.zeros(12, "i2")))
    assert_array_equal(out, total(12, "i2"))


@on_array_ranks()
def test_ctrl_c_while_an_array_describes_itself_is_not_lost(group):
    class Interrupted:
        def __init__(self):
            self.array, self.interrupts = np.ones(1), [KeyboardInterrupt()]
            self.__dlpack_device__ = self.array.__dlpack_device__

        def __dlpack__(self, **options):
            if self.interrupts:
                raise self.interrupts.pop()
            return self.array.__dlpack__(**options)

    for call in group.all_reduce, group.broadcast, lambda it: group.send(it, group.rank):
        with pytest.raises(KeyboardInterrupt):
            call(Interrupted())
