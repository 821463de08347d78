"""One rank that times the all-reduce of a NumPy array. Rank 0 prints one JSON object.

Usage: numpy_driver.py allfold|mpi4py BYTES SECONDS in-place|out-of-place
"""

import json
import os
import sys
from functools import partial

import numpy as np

from batches import Floats, Trial
from scenarios import two_cores


def allfold_trial(source: Floats, target: Floats) -> Trial:
    import allfold

    os.sched_setaffinity(0, [two_cores()[int(os.environ["RANK"])]])
    group = allfold.Group.from_env()

    def slowest(seconds: float) -> float:
        value = np.array([seconds])
        group.all_reduce(value, op="max")
        return float(value[0])

    return Trial(group.rank, group.size, source, target, partial(group.all_reduce, target), slowest)


def mpi4py_trial(source: Floats, target: Floats) -> Trial:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def slowest(seconds: float) -> float:
        value = np.array([seconds])
        world.Allreduce(MPI.IN_PLACE, value, MPI.MAX)
        return float(value[0])

    call = partial(world.Allreduce, MPI.IN_PLACE if source is target else source, target)
    return Trial(world.rank, world.size, source, target, call, slowest)


def main(library: str, size: str, seconds: str, placement: str) -> None:
    target = np.empty(int(size) // 4, np.float32)
    source = target if placement == "in-place" else np.empty_like(target)
    trial = {"allfold": allfold_trial, "mpi4py": mpi4py_trial}[library](source, target)
    us = trial.median_us(float(seconds))
    if trial.rank == 0:
        print(json.dumps({"median_us": us}))


if __name__ == "__main__":
    main(*sys.argv[1:])
