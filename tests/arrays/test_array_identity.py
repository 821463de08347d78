"""Element types that only move as bytes are compared too."""

import contextlib
import re
import warnings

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


def arrays_of_every_type():
    with contextlib.suppress(ImportError):
        import ml_dtypes  # noqa: F401  It adds its types to NumPy's list.
    plain = {np.dtype(kind) for kind in np.sctypeDict.values()}
    strings = {np.dtype(f"{kind}{length}") for kind in "SUV" for length in (1, 2, 4, 16)}
    for dtype in sorted((it for it in plain | strings if it.itemsize), key=str):
        yield str(dtype), np.zeros(1, dtype)
    for dtype in sorted(
        {it for it in vars(torch).values() if isinstance(it, torch.dtype)}, key=str
    ):
        if not str(dtype).startswith("torch.q"):  # These need a quantizer.
            yield str(dtype).removeprefix("torch."), torch.empty(1, dtype=dtype)


@on_array_ranks(2)
def test_no_two_types_of_numpy_or_torch_pass_for_each_other(group):
    """A mismatch shows each type as ranks compare it."""
    warnings.simplefilter("ignore")
    types = {}
    for name, array in arrays_of_every_type():
        pair = group.subgroup("pair", [0, 1])
        with pytest.raises((allfold.MismatchError, allfold.InvalidError)) as caught:
            pair.barrier() if group.rank else pair.broadcast(array)
        if shown := re.search(r"broadcast\((.+?) x \d", str(caught.value)):
            assert types.setdefault(shown[1], name) == name
    assert {"float8_e5m2", "float4_e2m1fn_x2", "complex32", "int4", "|S16", "<U1"} <= {
        *types.values()
    }
