"""The heat equation with a halo exchange, on MPI. heat_allfold.py is the same on allfold.

mpiexec -n 4 python heat_mpi4py.py
"""

import numpy as np
from mpi4py import MPI

import heat


def solve(comm: MPI.Comm, side: int, steps: int) -> str | None:
    """Returns a summary of the plate on rank 0."""
    rank, rows = comm.rank, heat.rows_of_each_rank(side, comm.size)
    above = rank - 1 if rank > 0 else MPI.PROC_NULL
    below = rank + 1 if rank + 1 < comm.size else MPI.PROC_NULL

    strip = heat.Strip(rows[rank], side, is_top=rank == 0)
    first_row, last_row = strip.rows[0], strip.rows[-1]
    for _ in range(steps):
        comm.Sendrecv(first_row, above, 0, strip.lower_halo, below)
        comm.Sendrecv(last_row, below, 0, strip.upper_halo, above)
        strip.step()

    plate = np.empty((side, side)) if rank == 0 else None
    comm.Gatherv(strip.rows, None if plate is None else [plate, [side * count for count in rows]])
    return None if plate is None else heat.summarize(plate)


if __name__ == "__main__":
    if summary := solve(MPI.COMM_WORLD, *heat.parse_arguments()):
        print(summary)
