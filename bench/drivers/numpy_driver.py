"""Times the f32 all-reduce of NumPy arrays, as one rank of allfold or of mpi4py.

Usage: run_driver.py numpy_driver allfold|mpi4py FOLDER
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from drivers.timing import Bits, Operands, Trial, serve
from harness.case import Case
from harness.topology import core_of

Library = tuple[int, Callable[[Bits | None, Bits], Callable[[], object]], Callable[[Bits], object]]
"""The rank; what makes a call from its input, unless in place, and output; and an in-place max."""


def allfold_library() -> Library:
    import allfold

    os.sched_setaffinity(0, [core_of(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))])
    group = allfold.Group.from_env()
    return (
        group.rank,
        lambda _, output: partial(group.all_reduce, output),
        partial(group.all_reduce, op="max"),
    )


def mpi4py_library() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return (
        world.rank,
        lambda it, output: partial(world.Allreduce, MPI.IN_PLACE if it is None else it, output),
        partial(world.Allreduce, MPI.IN_PLACE, op=MPI.MAX),
    )


def main(library: str, folder: str) -> None:
    rank, make_call, take_max = {"allfold": allfold_library, "mpi4py": mpi4py_library}[library]()

    def slowest(seconds: float) -> float:
        value = np.array([seconds])
        take_max(value)
        return float(value[0])

    def measure(case: Case, seconds: float) -> float:
        operands = Operands(case, rank, partial(np.empty, dtype=np.uint8))
        source = None if case.in_place else operands.input.view(np.float32)
        call = make_call(source, operands.output.view(np.float32))
        return Trial(operands, call, slowest).median_us(seconds)

    serve(Path(folder), rank, measure)


if __name__ == "__main__":
    main(*sys.argv[1:])
