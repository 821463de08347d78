"""Heat spreads through a square plate whose top edge is kept hot. Each rank has a strip of rows.

This file has the arithmetic. heat_allfold.py and heat_mpi4py.py add the communication.
"""

import argparse
import mmap
import zlib

import numpy as np
from numpy.typing import NDArray


def parse_arguments() -> tuple[int, int]:
    parser = argparse.ArgumentParser(description="Solves the heat equation on a square plate.")
    parser.add_argument("--side", type=int, default=128, help="in cells (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.side < 3 or arguments.steps < 0:
        parser.error("the side must be at least 3, and the steps at least 0")
    return arguments.side, arguments.steps


def rows_of_each_rank(side: int, ranks: int) -> list[int]:
    if ranks > side:
        raise SystemExit(f"a plate of {side} rows is too small for {ranks} ranks")
    return [(side + rank) // ranks for rank in range(ranks)]


class Strip:
    """One rank's rows, with a halo row above and below for a neighbour's row or the plate's edge."""

    def __init__(self, rows: int, side: int, is_top: bool) -> None:
        # At the start of a page. NumPy's own arrays lie anywhere, which changes its speed by a tenth.
        memory = np.frombuffer(mmap.mmap(-1, 8 * (2 * rows + 2) * side, mmap.MAP_PRIVATE))
        self._cells, self._sums = np.split(memory, [(rows + 2) * side])
        grid = self._cells.reshape(-1, side)
        self.upper_halo, self.rows, self.lower_halo = grid[0], grid[1:-1], grid[-1]
        self.upper_halo[:] = 100.0 if is_top else 0.0

    def step(self) -> None:
        """Gives each cell the mean of its four neighbours. The first and last columns stay cold."""
        cells, sums, side = self._cells, self._sums, len(self.upper_halo)
        np.add(cells[: -2 * side], cells[2 * side :], out=sums)
        sums += cells[side - 1 : -side - 1]
        sums += cells[side + 1 : -side + 1]
        np.multiply(sums, 0.25, out=cells[side:-side])
        self.rows[:, :: side - 1] = 0.0


def summarize(plate: NDArray[np.float64]) -> str:
    return f"mean temperature {plate.mean():.12f}, checksum {zlib.crc32(plate.tobytes()):08x}"


def solve_alone(side: int, steps: int) -> str:
    """The answer that any number of ranks must give."""
    strip = Strip(side, side, is_top=True)
    for _ in range(steps):
        strip.step()
    return summarize(strip.rows)
