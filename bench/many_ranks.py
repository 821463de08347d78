"""Measures how a rank's costs grow with the number of ranks. They may all share a few cores.

- Start-up: the CPU time that a rank takes to form a group on one host, and its descriptors then.
- Cache lines: those of shared memory that the last rank to enter an 8-byte all-reduce touches. It
  has the most to do. The others spin meanwhile, since waking them would take a line for each.
- Status traffic: the bytes that a rank sends over TCP because one rank is late, beyond heartbeats.

Usage: python bench/many_ranks.py [--ranks 8 16 32 64 128]
"""

import argparse
import ctypes
import multiprocessing
import os
import secrets
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import allfold

from harness.jobs import PEERS, ROOT, run
from harness.report import markdown
from harness.topology import ONLY_LOOPBACK

COUNTER = PEERS / "count_lines.so"
LATE_SECONDS = 2.5
FORK = multiprocessing.get_context("fork")

Join = Callable[[], allfold.Group]


def on_ranks(size: int, body: Callable[[Join], list[float]], **settings: str) -> list[list[float]]:
    """Returns each rank's figures. The ranks stay until all have theirs."""
    job, results = secrets.token_hex(), FORK.SimpleQueue()
    store = "127.0.0.1:29500" if "ALLFOLD_LINK" in settings else None

    def main(rank: int) -> None:
        os.environ.update(settings, ALLFOLD_RECORDS="off", ALLFOLD_SECRET=job)
        groups: list[allfold.Group] = []

        def join() -> allfold.Group:
            groups.append(allfold.Group(rank, size, job, timeout=120, store_address=store))
            return groups[0]

        try:
            results.put((rank, body(join)))
        except (allfold.Error, OSError) as error:
            results.put((rank, error))
        time.sleep(3600)

    ranks = [FORK.Process(target=main, args=(rank,), daemon=True) for rank in range(size)]
    for process in ranks:
        process.start()
    figures = dict(results.get() for _ in ranks)
    for process in ranks:
        process.kill()
    for process in ranks:
        process.join()
    if error := next((it for it in figures.values() if isinstance(it, BaseException)), None):
        raise error
    return [figures[rank] for rank in range(size)]


def start_up(join: Join) -> list[float]:
    def used() -> list[float]:
        return [time.process_time() * 1e3, len(os.listdir("/proc/self/fd"))]

    before = used()
    join()
    return [now - then for now, then in zip(used(), before, strict=True)]


def cache_lines(join: Join) -> list[float]:
    group, counter, counts = join(), ctypes.CDLL(str(COUNTER)), []
    if group.rank == 0:
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "memfd:allfold" in line:
                start, end = (int(it, 16) for it in line.split()[0].split("-"))
                counter.watch(ctypes.c_void_p(start), ctypes.c_size_t(end - start))
    for _ in range(5):
        time.sleep(0.1 * (group.rank == 0))
        counter.take_count()
        group.all_reduce(array("d", [1]))
        counts.append(counter.take_count())
    return [median(counts)]


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def status_traffic(join: Join) -> list[float]:
    """Compares a time in which all ranks sleep with one in which they wait for rank 0."""
    group, sent = join(), []
    for _ in range(3):
        group.barrier()
    for is_late in False, True:
        time.sleep(0.5)
        before = loopback_bytes()
        time.sleep(LATE_SECONDS * (group.rank == 0 or not is_late))
        group.barrier()
        time.sleep(0.5)
        sent.append(loopback_bytes() - before)
    return [(sent[1] - sent[0]) / group.size / 1024]


def measure(size: int) -> list[str]:
    cpu_ms, descriptors = map(mean, zip(*on_ranks(size, start_up), strict=True))
    (lines,) = on_ranks(size, cache_lines, ALLFOLD_SPIN="1min")[0]
    (kib,) = on_ranks(size, status_traffic, ALLFOLD_LINK="tcp")[0]
    return [f"{cpu_ms:.1f}", f"{descriptors:.0f}", f"{lines:.0f}", f"{kib:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures how a rank's costs grow.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64, 128])
    parser.add_argument("--is-isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.is_isolated:
        # In a network namespace of its own, all traffic on loopback is the job's.
        os.execvp(ONLY_LOOPBACK[0], [*ONLY_LOOPBACK, sys.executable, *sys.argv, "--is-isolated"])
    PEERS.mkdir(exist_ok=True)
    source = ROOT / "bench/drivers/count_lines.c"
    run(["cc", "-O2", "-shared", "-fPIC", "-ftls-model=initial-exec", source, "-o", COUNTER])
    names = ["Start-up, ms of CPU time", "Descriptors", "Cache lines", "Status traffic, KiB"]
    rows = zip(names, *map(measure, args.ranks), strict=True)
    print(markdown(["For each of so many ranks", *map(str, args.ranks)], rows, "lr"))


if __name__ == "__main__":
    main()
