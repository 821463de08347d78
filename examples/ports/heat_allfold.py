"""The heat equation with a halo exchange, on allfold. heat_mpi4py.py is the same on MPI.

allfold run -n 4 -- python heat_allfold.py
"""

import allfold
import numpy as np

import heat


def solve(group: allfold.Group, side: int, steps: int) -> str | None:
    """Returns a summary of the plate on rank 0."""
    rank, rows = group.rank, heat.rows_of_each_rank(side, group.size)
    above = rank - 1 if rank > 0 else None
    below = rank + 1 if rank + 1 < group.size else None

    strip = heat.Strip(rows[rank], side, is_top=rank == 0)
    first_row, last_row = strip.rows[0], strip.rows[-1]
    for _ in range(steps):
        group.sendrecv(first_row, above, strip.lower_halo, below)
        group.sendrecv(last_row, below, strip.upper_halo, above)
        strip.step()

    plate = np.empty((side, side)) if rank == 0 else None
    group.gather(strip.rows, out=plate, counts=[side * count for count in rows])
    return None if plate is None else heat.summarize(plate)


if __name__ == "__main__":
    if summary := solve(allfold.Group.from_env(), *heat.parse_arguments()):
        print(summary)
