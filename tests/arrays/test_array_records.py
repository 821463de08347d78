"""Structured arrays, whose views may leave out bytes that belong to other fields."""

import numpy as np
import pytest

import allfold
from forked import on_array_ranks

PACKED = np.dtype([("x", "i1"), ("y", "i1"), ("z", "i4")])
PADDED = np.dtype([("x", "i1"), ("y", "i1"), ("z", "i4")], align=True)
NESTED = np.dtype([("inner", PADDED, (2,)), ("other", "f8")])


@on_array_ranks(2)
def test_a_view_that_hides_fields_is_refused(group):
    for dtype in PACKED, PADDED:
        for records in np.zeros(4, dtype), group.alloc(4, dtype):
            records["y"] = group.rank
            views = [records[["x"]], records[["z"]], records[["x", "z"]][::2]]
            views += [memoryview(views[0]), records.view(np.recarray)[["x"]]]
            for view in views:
                with pytest.raises(allfold.InvalidError, match="leaves out some of each record"):
                    group.broadcast(view)
                with pytest.raises(allfold.InvalidError, match="leaves out some of each record"):
                    group.recv(view, 1 - group.rank)
            assert (records["y"] == group.rank).all()


@on_array_ranks(2)
def test_whole_records_single_fields_and_copies_are_moved(group):
    for pick in (
        lambda it: it,
        lambda it: it[::2],
        lambda it: it["inner"],
        lambda it: it["inner"]["z"],
        lambda it: it["inner"][["x", "z"]].copy(),
    ):
        ours, roots = np.zeros(4, NESTED), np.zeros(4, NESTED)
        ours["inner"]["z"], roots["inner"]["z"] = 7 + group.rank, 7
        group.broadcast(picked := pick(ours))
        assert (picked == pick(roots)).all()
    ours["other"] = group.rank
    group.broadcast(ours["inner"])
    assert (ours["other"] == group.rank).all()


@on_array_ranks(2)
def test_objects_and_the_other_byte_order_are_refused(group):
    with_object = np.zeros(2, [("x", "i8"), ("y", "O")])
    for array, cause in [
        (np.zeros(2, object), "Python objects"),
        (with_object, "Python objects"),
        (with_object[["x"]], "leaves out some of each record"),
        (np.zeros(2, np.dtype("i4").newbyteorder()), "byte order"),
    ]:
        with pytest.raises(allfold.InvalidError, match=cause):
            group.broadcast(array)
