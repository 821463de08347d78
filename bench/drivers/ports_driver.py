"""Times a program of examples/ports/, or one kind of call, as one rank of allfold or of mpi4py.

Usage: run_driver.py ports_driver allfold|mpi4py FOLDER
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from drivers.timing import serve
from harness.case import Case
from harness.jobs import ROOT
from harness.topology import core_of

STEPS = 200
"""In one run: the steps of `heat`, the tasks of `primes`, or the calls."""
LEAST_RUNS = 3


def join(library: str) -> Any:
    if library == "mpi4py":
        return importlib.import_module("mpi4py.MPI").COMM_WORLD
    os.sched_setaffinity(0, [core_of(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))])
    return importlib.import_module("allfold").Group.from_env()


@cache
def answer(example: str, size: int) -> object:
    return importlib.import_module(example).solve_alone(size, STEPS)


def run_example(library: str, group: Any, case: Case) -> float:
    """Returns the seconds that it took, once it has given the same answer as one process."""
    solve = importlib.import_module(f"{case.collective}_{library}").solve
    start = time.perf_counter()
    summary = solve(group, case.size, STEPS)
    seconds = time.perf_counter() - start
    if group.rank == 0 and summary != (expected := answer(case.collective, case.size)):
        raise RuntimeError(f"{library} gives {summary!r}, but one process {expected!r}")
    return seconds


def run_exchanges(library: str, group: Any, case: Case) -> float:
    """Each rank writes its data anew before each exchange, and that counts towards the time."""
    rank, peer = group.rank, 1 - group.rank
    data, out = np.empty(case.size, np.uint8), np.empty(case.size, np.uint8)
    exchange: Callable[..., object] = group.sendrecv if library == "allfold" else group.Sendrecv
    arguments = (data, peer, out, peer) if library == "allfold" else (data, peer, 0, out, peer)
    start = time.perf_counter()
    for step in range(STEPS):
        data.fill(step + rank)
        exchange(*arguments)
    seconds = time.perf_counter() - start
    if (out != STEPS - 1 + peer).any():
        raise RuntimeError(f"wrong result on rank {rank}")
    return seconds


def run_objects(library: str, group: Any, case: Case) -> float:
    sent = got = tuple(range(case.size))
    send: Callable[..., object] = group.send_object if library == "allfold" else group.send
    recv: Callable[..., Any] = group.recv_object if library == "allfold" else group.recv
    start = time.perf_counter()
    if group.rank == 0:
        for _ in range(STEPS):
            send(got, 1)
            got = recv(source=1)
    else:
        for _ in range(STEPS):
            send(recv(source=0), 0)
    seconds = time.perf_counter() - start
    if got != sent:
        raise RuntimeError("the object has changed on its way")
    return seconds


def main(library: str, folder: str) -> None:
    sys.path.append(str(ROOT / "examples/ports"))
    group = join(library)
    broadcast = group.broadcast if library == "allfold" else group.Bcast

    def measure(case: Case, seconds: float) -> float:
        """Rank 0's microseconds for a step, in the median run. The first run only warms up."""
        run = {"sendrecv": run_exchanges, "objects": run_objects}.get(case.collective, run_example)
        times: list[float] = []
        goes_on = np.ones(1, np.uint8)
        while goes_on[0]:
            group.barrier()
            times.append(run(library, group, case))
            goes_on[0] = len(times) <= LEAST_RUNS or sum(times[1:]) < seconds
            broadcast(goes_on)
        return median(times[1:]) / STEPS * 1e6

    serve(Path(folder), group.rank, measure)


if __name__ == "__main__":
    main(*sys.argv[1:])
