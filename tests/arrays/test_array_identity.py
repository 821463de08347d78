"""Element types that only move as bytes are compared too."""

import numpy as np
import pytest
import torch

import allfold
from forked import on_array_ranks

RECORD = np.dtype([("x", "f4"), ("y", "f4"), ("id", "i8")])
PAIRS = [
    (np.zeros(2, RECORD), np.zeros(2, [("y", "f4"), ("x", "f4"), ("id", "i8")])),
    (np.zeros(2, RECORD), np.zeros(2, [("x", "i4"), ("y", "f4"), ("id", "i8")])),
    (np.zeros(2, "S8"), np.zeros(4, "S4")),
    (np.zeros(2, "S8"), np.zeros(2, "U2")),
]


@on_array_ranks(2)
def test_records_and_strings_of_different_types_are_a_mismatch(group):
    for pair in PAIRS:
        with pytest.raises(allfold.MismatchError, match="bytes of type"):
            group.subgroup("pair", [0, 1]).broadcast(pair[group.rank].copy())


@on_array_ranks(2)
def test_one_record_type_matches_wherever_its_array_lies(group):
    data = np.frombuffer(bytearray(33), RECORD, count=2, offset=group.rank)
    if group.rank == 0:
        data["id"] = [5, 6]
    group.broadcast(data)
    assert data["id"].tolist() == [5, 6]


@on_array_ranks(2)
def test_two_kinds_of_float8_are_a_mismatch(group):
    data = torch.full([4], 3.0).to([torch.float8_e4m3fn, torch.float8_e5m2][group.rank])
    with pytest.raises(allfold.MismatchError, match=r"(?s)float8_e4m3fn x 4.*float8_e5m2 x 4"):
        group.broadcast(data)
