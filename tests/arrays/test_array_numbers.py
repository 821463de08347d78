"""Reductions of numbers, scans, min and max with their location, and `split`."""

import enum

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allfold
from forked import on_array_ranks, on_both_links


def assert_is(got, wanted):
    assert (got, type(got)) == (wanted, type(wanted))


@on_both_links()
def test_a_python_number_is_reduced_as_python_would(group):
    rank = group.rank
    for own, op, result in [
        (rank + 0.5, "sum", 4.5),
        (rank - 5, "sum", -12),
        (rank - 5, "product", -60),
        (min(rank, 1) * 2**62, "product", 0),
        (rank**2, "avg", 5 / 3),
        (rank, ("premul_sum", 0.5), 1.5),
        (2**63 - 1 - rank, "max", 2**63 - 1),
        (1 << rank, "or", 7),
        (rank > 0, "sum", 2),
        (rank > 0, "and", False),
        (rank > 0, "max", True),
        (complex(rank, 1), "sum", 3 + 3j),
        (enum.IntEnum("Code", "a b c")(rank + 1), "sum", 6),
    ]:
        assert_is(group.all_reduce(own, op), result)
        assert_is(group.reduce(own, op, 1), result if rank == 1 else None)


@on_array_ranks()
def test_a_numpy_scalar_keeps_its_type(group):
    for kind in np.float16, np.float32, np.float64, np.uint8, np.int64, np.complex128:
        own = kind(group.rank + 1)
        assert_is(group.all_reduce(own), kind(6))
        assert_is(group.reduce(own, "product", 2), kind(6) if group.rank == 2 else None)
        assert_is(group.exclusive_scan(own), kind([0, 1, 3][group.rank]))
        assert own == group.rank + 1
    assert_is(group.all_reduce(np.uint8(100)), np.uint8(44))
    assert_is(group.all_reduce(np.True_), np.True_)
    assert group.all_reduce([1, np.int64(1), True][group.rank]) == 3
    assert group.all_reduce([1.0, np.float64(1), 1.0][group.rank]) == 3
    without_axes = np.array(1.0)
    assert group.all_reduce(without_axes) is None and without_axes == 3


@on_array_ranks()
def test_a_python_int_never_wraps(group):
    for own, op, cause in [(2**62, "sum", "may not fit"), (2**63, "min", "does not fit")]:
        with pytest.raises(allfold.InvalidError, match=f"all_reduce .* {cause} in 64 bits"):
            group.all_reduce(own, op)
    for factor in 2**21, -(2**32), 2**40 + 1:
        with pytest.raises(OverflowError):
            group.all_reduce(factor + (factor < 0), "product")
    assert group.all_reduce(-(2**21), "product") == -(2**63)


@on_array_ranks(2)
def test_an_int_does_not_match_a_float(group):
    with pytest.raises(allfold.MismatchError, match=r"(?s)i64 x 1.*f64 x 1"):
        group.all_reduce([0, 1.5][group.rank])


@on_both_links()
def test_scans(group):
    rank = group.rank
    assert_is(group.scan(rank + 2), [2, 5, 9][rank])
    assert_is(group.exclusive_scan(rank + 2), [0, 2, 5][rank])
    assert_is(group.exclusive_scan(-1.0 * rank, "min"), [np.inf, 0.0, -1.0][rank])
    rows = np.random.default_rng(1).integers(100, size=(3, 500, 41))
    data, out = rows[rank].copy(order="F"), np.empty((500, 41), "i8")
    group.exclusive_scan(data, out=out, async_op=True).wait()
    assert_array_equal(out, rows[:rank].sum(0))
    group.scan(data, "max")
    assert_array_equal(data, rows[: rank + 1].max(0))
    with pytest.raises(allfold.InvalidError, match="^scan .* avg is not defined for a scan"):
        group.scan(1.0, "avg")


@on_both_links()
def test_min_and_max_with_their_location(group):
    rank = group.rank
    assert group.min_loc([2.5, -1.0, -1.0][rank]) == (-1.0, 1)
    assert group.max_loc([7, 7, 3][rank], 100 - rank) == (7, 99)
    value, location = group.max_loc(np.float32(rank))
    assert_is(value, np.float32(2))
    assert_is(location, 2)
    rows = np.random.default_rng(2).integers(3, size=(3, 40, 30)).astype("f4")
    own = rows[rank].copy(order="F")
    assert_array_equal(group.min_loc(own), (rows.min(0), rows.argmin(0)))
    indices = np.arange(30) + 30 * rank
    assert_array_equal(group.max_loc(own, indices)[1], rows.argmax(0) * 30 + np.arange(30))
    assert_array_equal(own, rows[rank])
    for arguments in [(1.0, 0.5), (own, 0.5), (own, [1, 2]), ("text",), (None,), (1j,), (2**70,)]:
        with pytest.raises(allfold.InvalidError, match="^min_loc #.* was refused"):
            group.min_loc(*arguments)
    group.barrier()


@on_both_links(4)
def test_split(group):
    rank = group.rank
    column = group.split(rank % 2, -rank)
    assert column.all_gather_object(rank) == [[2, 0], [3, 1]][rank % 2]
    some = group.split(np.int64(7) if rank else None)
    assert (some and (some.name, some.all_reduce(rank))) == (("world/7", 6) if rank else None)
    with pytest.raises(allfold.InvalidError, match="^split .* the color must be an integer"):
        group.split("red")
    group.barrier()


@on_array_ranks(size=2)
def test_a_location_may_be_any_kind_of_integer(group):
    assert group.min_loc(np.float32(-group.rank), np.uint64(7 + group.rank)) == (-1, 8)


class Interrupting:
    def __array__(self, *args, **kwargs):
        raise KeyboardInterrupt


@on_array_ranks(size=2)
def test_an_interrupt_while_the_values_are_copied_takes_its_sequence_number(group):
    if group.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            group.min_loc(Interrupting())
    with pytest.raises(allfold.MismatchError, match="refused before it began"):
        group.min_loc(1.0)
