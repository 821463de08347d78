"""The types of `ml_dtypes`, and JAX, which uses them."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import allfold
from forked import on_array_ranks, on_both_links
from time_limits import JOB_TIMEOUT_S

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/train_jax.py"


@on_both_links()
def test_bfloat16_is_reduced_in_f32(group):
    rows = np.random.default_rng(0).normal(size=(3, 100, 90)).astype(ml_dtypes.bfloat16)
    wide = rows.astype("f4")
    wanted = (wide[0] + wide[1] + wide[2]).astype(ml_dtypes.bfloat16)
    for async_op in False, False, True:
        data = rows[group.rank].copy()
        allfold.wait_all([group.all_reduce(data.T[::2], async_op=async_op)])
        assert_array_equal(data[:, ::2], wanted[:, ::2])
        assert_array_equal(data[:, 1::2], rows[group.rank][:, 1::2])
    total = group.all_reduce(ml_dtypes.bfloat16(1.5))
    assert (total, type(total)) == (4.5, ml_dtypes.bfloat16)
    data.flags.writeable = False
    with pytest.raises(allfold.InvalidError, match="read-only"):
        group.all_reduce(data)
    in_group_memory = group.alloc(50_000, ml_dtypes.bfloat16)
    in_group_memory += 1
    group.all_reduce(in_group_memory)
    assert (in_group_memory == 3).all()


@on_array_ranks(2)
def test_the_types_match_torchs(group):
    for name in "bfloat16", "float8_e4m3fn", "float8_e5m2":
        if group.rank == 0:
            group.broadcast(np.array([0.5, -3], getattr(ml_dtypes, name)))
        else:
            group.broadcast(tensor := torch.zeros(2, dtype=getattr(torch, name)))
            assert tensor.float().tolist() == [0.5, -3]


@on_array_ranks(2)
def test_narrow_types_move_and_keep_apart(group):
    for kind in ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4:
        whole = np.zeros(2, kind)
        group.all_gather(np.array([group.rank + 2], kind), out=whole)
        assert whole.tolist() == [2, 3]
        with pytest.raises(allfold.InvalidError, match="can be moved, but not reduced"):
            group.all_reduce(whole)
    with pytest.raises(allfold.MismatchError, match="(?s)float8_e4m3fn.*float8_e5m2"):
        group.broadcast(np.ones(1, [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2][group.rank]))


def run(size, *arguments):
    command = [sys.executable, "-m", "allfold", "run", "-n", str(size), "--", sys.executable]
    done = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, timeout=JOB_TIMEOUT_S, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_jax_example_trains_as_one_process_does():
    def slopes(size):
        lines = run(size, EXAMPLE).splitlines()
        return [[float(it) for it in line.split("slopes")[1].split()] for line in lines]

    (alone,), (first, second) = slopes(1), slopes(2)
    assert first == second
    assert_allclose(first, alone, atol=0.002)
    assert_allclose(first, range(8), atol=0.01)


def test_jax_arrays_are_never_written():
    program = """
import allfold, jax.numpy as jnp, pytest
group = allfold.Group.from_env()
for dtype in jnp.float32, jnp.bfloat16, jnp.float8_e5m2:
    with pytest.raises(allfold.InvalidError, match="read-only"):
        group.all_gather(jnp.ones(2, dtype))
"""
    run(1, "-c", program)
