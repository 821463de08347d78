"""Measures how the cost of async calls grows with the number that are open at once, on 2 ranks.

Rank 0 makes all of its calls before rank 1 makes any, and then waits for each. The figures are rank
0's CPU time and its growth in resident memory, each run in new processes.

Usage: python bench/open_calls.py [--counts 10000,100000] [--runs 5]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import allfold
import numpy as np
import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")
PENDING_RECEIVES = 10_000
BLOCKING_CALLS = 20_000

Start = Callable[[int], Any]
"""Makes the call with this index, and returns its handle."""
Kind = Callable[[allfold.Group, int], Start]


def array_all_reduces(group: allfold.Group, count: int) -> Start:
    arrays = [np.zeros(2) for _ in range(count)]
    return lambda index: group.all_reduce(arrays[index], async_op=True)


def array_all_reduces_of_one_array(group: allfold.Group, _count: int) -> Start:
    array = np.zeros(2)
    return lambda _: group.all_reduce(array, async_op=True)


def array_receives_into_one_array(group: allfold.Group, _count: int) -> Start:
    array, transfer = np.zeros(2), group.send if group.rank else group.recv
    return lambda _: transfer(array, 1 - group.rank, async_op=True)


def torch_all_reduces(_group: allfold.Group, count: int) -> Start:
    tensors = [torch.zeros(2) for _ in range(count)]
    return lambda index: dist.all_reduce(tensors[index], async_op=True)


def torch_transfers(group: allfold.Group, count: int) -> Start:
    tensors = [torch.zeros(2) for _ in range(count)]
    transfer: Any = dist.isend if group.rank else dist.irecv
    return lambda index: transfer(tensors[index], 1 - group.rank)


def torch_receives_into_one_tensor(group: allfold.Group, _count: int) -> Start:
    tensor = torch.zeros(2)
    transfer: Any = dist.isend if group.rank else dist.irecv
    return lambda _: transfer(tensor, 1 - group.rank)


def torch_list_all_gathers(_group: allfold.Group, count: int) -> Start:
    own, lists = torch.zeros(2), [[torch.zeros(2), torch.zeros(2)] for _ in range(count)]
    return lambda index: dist.all_gather(lists[index], own, async_op=True)


KINDS: list[Kind] = [
    array_all_reduces,
    array_all_reduces_of_one_array,
    array_receives_into_one_array,
    torch_all_reduces,
    torch_transfers,
    torch_receives_into_one_tensor,
    torch_list_all_gathers,
]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def on_two_ranks(measure: Callable[[allfold.Group], tuple[float, float]]) -> tuple[float, float]:
    """Returns rank 0's figures. The ranks have a group of arrays, and torch's default group."""

    def run(rank: int) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("allfold", f"file://{folder}/store", rank=rank, world_size=2)
        figures = measure(allfold.Group(rank, 2, Path(folder).name))
        if rank == 0:
            sender.send(figures)
        dist.destroy_process_group()

    receiver, sender = FORK.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [FORK.Process(target=run, args=(rank,)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            if rank.exitcode != 0:
                raise SystemExit("a rank has failed")
    figures: tuple[float, float] = receiver.recv()
    return figures


def cost(kind: Kind, count: int) -> tuple[float, float]:
    """In seconds and MiB."""

    def measure(group: allfold.Group) -> tuple[float, float]:
        start = kind(group, count)
        group.barrier()
        if group.rank == 1:
            are_open.wait()
        seconds, memory = time.process_time(), resident_bytes()
        works = [start(index) for index in range(count)]
        are_open.set()
        most_memory = resident_bytes()
        for work in works:
            work.wait()
        most_memory = max(most_memory, resident_bytes())
        return time.process_time() - seconds, (most_memory - memory) / 2**20

    are_open = FORK.Event()
    return on_two_ranks(measure)


def all_reduce_beside_receives(group: allfold.Group) -> tuple[float, float]:
    """In µs, without and with receives pending in another group."""

    def time_us() -> float:
        group.barrier()
        start = time.perf_counter()
        for _ in range(BLOCKING_CALLS):
            group.all_reduce(data)
        return (time.perf_counter() - start) / BLOCKING_CALLS * 1e6

    def without_and_with() -> tuple[float, float]:
        alone = time_us()
        works = [other.recv(np.zeros(2), peer, async_op=True) for _ in range(PENDING_RECEIVES)]
        beside = time_us()
        for work in works:
            other.send(data, peer)
            work.wait()
        return alone, beside

    data, other, peer = np.zeros(2), group.subgroup("other", [0, 1]), 1 - group.rank
    rounds = [without_and_with() for _ in range(9)]
    return median(alone for alone, _ in rounds), median(beside for _, beside in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", default="10000,100000", help="two; default: %(default)s")
    parser.add_argument("--runs", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    counts = [int(count) for count in args.counts.split(",") if count.strip().isdigit()]
    if len(counts) != 2 or min(args.runs, *counts) < 1:
        parser.error("give two counts and a number of runs, each at least 1")
    few, many = counts
    print(
        f"| Open calls | {few:,}, s | {many:,}, s | Ratio | {few:,}, MiB | {many:,}, MiB | Ratio |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for kind in KINDS:
        runs = [(cost(kind, few), cost(kind, many)) for _ in range(args.runs)]
        cells = [kind.__name__.replace("_", " ")]
        for figure, digits in (0, 2), (1, 0):
            low, high = (median(run[size][figure] for run in runs) for size in (0, 1))
            cells += [f"{low:.{digits}f}", f"{high:.{digits}f}", f"{high / max(low, 1e-9):.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    alone, beside = on_two_ranks(all_reduce_beside_receives)
    print(
        f"\nA blocking all-reduce of an array takes {alone:.2f} µs, and {beside:.2f} µs while "
        f"another group has {PENDING_RECEIVES:,} receives pending."
    )


if __name__ == "__main__":
    main()
