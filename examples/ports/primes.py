"""Lists the primes in consecutive ranges of numbers. No two results need have the same length.

This file has the arithmetic. primes_allfold.py and primes_mpi4py.py add a master that hands the
ranges out to workers.
"""

import argparse
import functools
import math
import zlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Task = tuple[int, int]
"""The start and the end of a range."""

STOP: Task = (0, 0)


def parse_arguments() -> tuple[int, int]:
    parser = argparse.ArgumentParser(description="Lists primes, with a master and its workers.")
    parser.add_argument("--width", type=int, default=1000, help="of a range (default: %(default)s)")
    parser.add_argument("--tasks", type=int, default=1000, help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.width, arguments.tasks) < 1:
        parser.error("the width and the tasks must be at least 1")
    return arguments.width, arguments.tasks


def make_tasks(width: int, count: int, ranks: int = 2) -> list[Task]:
    if ranks < 2:
        raise SystemExit("this needs a master and a worker: start at least 2 ranks")
    return [(start, start + width) for start in range(0, count * width, width)]


def find(start: int, end: int) -> Numbers:
    """The sieve of Eratosthenes, on one range."""
    is_prime = np.ones(end - start, dtype=bool)
    is_prime[: max(0, 2 - start)] = False
    for prime in _primes_up_to(math.isqrt(end - 1)):
        is_prime[max(prime * prime - start, -start % prime) :: prime] = False
    return np.flatnonzero(is_prime) + start


@functools.cache
def _primes_up_to(limit: int) -> list[int]:
    return list(map(int, find(0, limit + 1))) if limit >= 2 else []


def summarize(results: Mapping[Task, Numbers]) -> str:
    found = np.concatenate([results[task] for task in sorted(results)])
    return f"{len(found)} primes, checksum {zlib.crc32(found.tobytes()):08x}"


def solve_alone(width: int, count: int) -> str:
    """The answer that any number of ranks must give."""
    return summarize({task: find(*task) for task in make_tasks(width, count)})
