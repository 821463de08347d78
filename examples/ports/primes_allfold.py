"""A master and its workers, on allfold. primes_mpi4py.py is the same on MPI.

allfold run -n 4 -- python primes_allfold.py
"""

import allfold
import numpy as np

import primes


def solve(group: allfold.Group, width: int, count: int) -> str | None:
    """Returns a summary of the primes on rank 0, which is the master."""
    bounds = np.zeros(2, np.int64)
    if group.rank > 0:
        group.recv(bounds, 0)
        while bounds[1] > 0:
            group.send(primes.find(*bounds.tolist()), 0)
            group.recv(bounds, 0)
        return None

    tasks = iter(primes.make_tasks(width, count, group.size))
    running, results = {}, {}

    def hand_out(worker: int) -> None:
        bounds[:] = task = next(tasks, primes.STOP)
        group.send(bounds, worker)
        if task != primes.STOP:
            running[worker] = task

    for worker in range(1, group.size):
        hand_out(worker)
    while running:
        message = group.matched_probe()
        results[running.pop(message.source)] = message.recv_array()
        hand_out(message.source)
    return primes.summarize(results)


if __name__ == "__main__":
    if summary := solve(allfold.Group.from_env(), *primes.parse_arguments()):
        print(summary)
