"""CUDA arrays: without a driver, and on the driver's test double."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda_arrays import Array, ExchangedArray

import allfold
from forked import on_array_ranks
from time_limits import JOB_TIMEOUT_S

HERE = Path(__file__).resolve().parent
DOUBLE = HERE.parents[1] / "target" / "cuda-double"
METAL = 8


@on_array_ranks(2)
def test_a_device_that_cannot_be_used_is_refused_and_the_group_goes_on(group):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    nowhere = ctypes.c_void_p(4096)
    for kind in Array, ExchangedArray:
        with pytest.raises(allfold.DeviceError, match="all_reduce.*CUDA is not available"):
            group.all_reduce(kind(nowhere, 4))
        with pytest.raises(allfold.DeviceError, match="send.*CUDA is not available"):
            group.send(kind(nowhere, 4), 1 - group.rank)
        with pytest.raises(allfold.InvalidError, match="only arrays in CPU or CUDA memory"):
            group.all_reduce(kind(nowhere, 4, device=(METAL, 0)))
    group.all_reduce(data := np.ones(2))
    assert data.tolist() == [2, 2]


def test_calls_come_after_the_stream_of_the_arrays_library():
    assert (DOUBLE / "libcuda.so").exists(), "run `make cuda-double` first"
    launcher = [sys.executable, "-m", "allfold", "run", "-n", "2", "--"]
    done = subprocess.run(
        [*launcher, sys.executable, HERE / "cuda_rank.py"],
        env=os.environ | {"LD_LIBRARY_PATH": str(DOUBLE)},
        capture_output=True,
        text=True,
        timeout=JOB_TIMEOUT_S,
        check=False,
    )
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr
