"""Compares the programs of examples/ports/ with their mpi4py twins, on 2 ranks. It also times
`sendrecv` and the calls on objects by themselves.

Each MPI runs with the best of its settings. Every run of every library must give the same answer as
one process alone. The libraries take turns, and a speed-up is the median of the rounds' ratios.

Usage: python bench/ports.py [PROGRAM ...] [--link shm|tcp] [--rounds 9]
"""

import argparse
import os
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from contenders.mpi_libraries import KEEP_HEAP, MPIS
from contenders.mpi_ranks import tuned
from contenders.python_ranks import AllfoldArrays, Mpi4py
from harness import jobs
from harness.case import KIB, MIB, Case, Link, size_name
from harness.report import markdown, number, ratio
from harness.rounds import describe_machine
from harness.scenario import OURS, Contender, Table

DRIVER = "ports_driver"
SECONDS = 0.05

PROGRAMS: Mapping[str, Mapping[int, str]] = {
    "heat": {side: f"Heat, a step on {side} × {side} cells" for side in (32, 128, 512)},
    "primes": {width: f"Primes, a range of {width:,} numbers" for width in (10, 1000, 10_000)},
    "sendrecv": {size: f"`sendrecv` of {size_name(size)}" for size in (8, KIB, 64 * KIB, MIB)},
    "objects": {2: "A tuple of two numbers as an object, there and back"},
}


@dataclass(frozen=True)
class Mpi4pyPorts(Mpi4py):
    driver: str = DRIVER


def contenders_for(case: Case) -> list[Contender]:
    contenders: list[Contender] = [AllfoldArrays(driver=DRIVER)]
    contenders += [tuned(mpi, case, Mpi4pyPorts) for mpi in MPIS]
    for contender in contenders:
        contender.prepare()
        contender.settings(case)
    return contenders


def measure(cases: list[Case], rounds: int) -> dict[Case, dict[str, list[float]]]:
    """Microseconds by case, library and round."""
    contenders = {case: contenders_for(case) for case in cases}
    times: dict[Case, dict[str, list[float]]] = {
        case: {it.name: [] for it in contenders[case]} for case in cases
    }
    for _ in range(rounds):
        # Each round has new processes, so that none keeps a lucky place in memory.
        jobs.end_all()
        for case in cases:
            for it in random.sample(contenders[case], len(contenders[case])):
                times[case][it.name].append(it.measure(case, SECONDS)[it.name])
    return times


def row(case: Case, times: dict[str, list[float]]) -> list[str]:
    """Each library's median, and allfold's speed-up over the best of the others."""
    table = Table([case.size], {name: [rounds] for name, rounds in times.items()})
    ratios = table.ratios(table.best_peer(case.size), OURS, case.size)
    return [
        PROGRAMS[case.collective][case.size],
        *(number(median(rounds)) for rounds in times.values()),
        ratio(median(ratios)),
        f"{ratio(min(ratios))}–{ratio(max(ratios))}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(PROGRAMS)}; default: all")
    parser.add_argument("--link", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not set(arguments.programs) <= set(PROGRAMS):
        parser.error(f"give at least 1 round, and programs among {', '.join(PROGRAMS)}")
    link: Link = arguments.link
    # The MPIs have this anyway, and it changes the time of NumPy's temporary arrays.
    os.environ.update({name: str(value) for name, value in KEEP_HEAP.items()})
    programs = arguments.programs or PROGRAMS
    cases = [Case(it, size, link=link) for it in programs for size in PROGRAMS[it]]
    try:
        rows = [row(*item) for item in measure(cases, arguments.rounds).items()]
    except jobs.Failure as failure:
        sys.exit(str(failure))
    finally:
        jobs.end_all()
    libraries = [f"{name}, µs" for name in [OURS, *(mpi.name for mpi in MPIS)]]
    print(f"{describe_machine()}\n")
    print(markdown(["Program", *libraries, "Speed-up", "Range"], rows, "lr"))


if __name__ == "__main__":
    main()
