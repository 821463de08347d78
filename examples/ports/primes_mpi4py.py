"""A master and its workers, on MPI. primes_allfold.py is the same on allfold.

mpiexec -n 4 python primes_mpi4py.py
"""

import numpy as np
from mpi4py import MPI

import primes


def solve(comm: MPI.Comm, width: int, count: int) -> str | None:
    """Returns a summary of the primes on rank 0, which is the master."""
    bounds = np.zeros(2, np.int64)
    if comm.rank > 0:
        comm.Recv(bounds, 0)
        while bounds[1] > 0:
            comm.Send(primes.find(*bounds.tolist()), 0)
            comm.Recv(bounds, 0)
        return None

    tasks = iter(primes.make_tasks(width, count, comm.size))
    running, results, status = {}, {}, MPI.Status()

    def hand_out(worker: int) -> None:
        bounds[:] = task = next(tasks, primes.STOP)
        comm.Send(bounds, worker)
        if task != primes.STOP:
            running[worker] = task

    for worker in range(1, comm.size):
        hand_out(worker)
    while running:
        message = comm.Mprobe(status=status)
        found = np.empty(status.Get_count(MPI.INT64_T), np.int64)
        message.Recv(found)
        results[running.pop(status.source)] = found
        hand_out(status.source)
    return primes.summarize(results)


if __name__ == "__main__":
    if summary := solve(MPI.COMM_WORLD, *primes.parse_arguments()):
        print(summary)
