"""Times calls on NumPy arrays of f32, as one rank of allfold or of mpi4py.

Usage: run_driver.py numpy_driver allfold|mpi4py FOLDER
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from drivers.timing import ROOT, Bits, Operands, Trial, serve
from harness.case import Case
from harness.topology import core_of

Call = Callable[[], object]


def round_trip(rank: int, send: Call, receive: Call) -> Call:
    first, second = (send, receive) if rank == 0 else (receive, send)
    return lambda: (first(), second())


class Allfold:
    def __init__(self) -> None:
        import allfold

        os.sched_setaffinity(0, [core_of(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))])
        self._group = allfold.Group.from_env()
        self.rank, self.barrier = self._group.rank, self._group.barrier

    def take_max(self, values: Bits) -> None:
        self._group.all_reduce(values, "max")

    def call(self, case: Case, source: Bits, target: Bits) -> Call:
        group, peer = self._group, 1 - self.rank
        if case.collective == "send-recv":
            send, receive = partial(group.send, source, peer), partial(group.recv, target, peer)
            return round_trip(self.rank, send, receive)
        method = getattr(group, case.collective.replace("-", "_"))
        if case.in_place:
            return lambda: method(target)
        return lambda: method(source, out=target)


class Mpi4py:
    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self.rank, self.barrier = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Barrier

    def take_max(self, values: Bits) -> None:
        self._mpi.COMM_WORLD.Allreduce(self._mpi.IN_PLACE, values, self._mpi.MAX)

    def call(self, case: Case, source: Bits, target: Bits) -> Call:
        world, peer = self._mpi.COMM_WORLD, 1 - self.rank
        if case.collective == "send-recv":
            send, receive = partial(world.Send, source, peer), partial(world.Recv, target, peer)
            return round_trip(self.rank, send, receive)
        if case.collective == "broadcast":
            broadcast = world.Bcast
            return lambda: broadcast(target, ROOT)
        method = {
            "all-reduce": world.Allreduce,
            "reduce-scatter": world.Reduce_scatter_block,
            "all-gather": world.Allgather,
        }[case.collective]
        given = self._mpi.IN_PLACE if case.in_place else source
        return lambda: method(given, target)


def main(name: str, folder: str) -> None:
    library = Allfold() if name == "allfold" else Mpi4py()

    def slowest(seconds: float) -> float:
        value = np.array([seconds])
        library.take_max(value)
        return float(value[0])

    def measure(case: Case, seconds: float) -> float:
        operands = Operands(case, library.rank, partial(np.empty, dtype=np.uint8))
        call = library.call(case, operands.input.view(np.float32), operands.output.view(np.float32))
        return Trial(operands, call, library.barrier, slowest).median_us(seconds)

    serve(Path(folder), library.rank, measure)


if __name__ == "__main__":
    main(*sys.argv[1:])
