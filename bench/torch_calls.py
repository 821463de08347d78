"""Times each of torch's calls at 1 KiB on 2 ranks, where a call is mostly overhead.

Each is shown beside the same call on a backend that does nothing, which is torch's own cost, and
beside the exchange itself, as `allfold bench` measures it from Rust.

Usage: python bench/torch_calls.py [--rounds 15]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from drivers.noop_backend import NamedGroup

RANKS = 2
BYTES = 1024
CALLS_PER_ROUND = 2000
BASELINE = "all_reduce"

# Each row's collective in `allfold bench`, and how many of that benchmark's calls it makes.
EXCHANGES = {
    "all_reduce": ("all-reduce", 1),
    "reduce": ("reduce", 1),
    "broadcast": ("broadcast", 1),
    "all_gather_into_tensor": ("all-gather", 1),
    "reduce_scatter_tensor": ("reduce-scatter", 1),
    "all_to_all_single": ("all-to-all", 1),
    "barrier": ("barrier", 1),
    "send, and recv on the other rank": ("send-recv", 0.5),
    "all_gather of a list": ("all-gather", 1),
    "reduce_scatter of a list": ("reduce-scatter", 1),
    "gather": ("gather", 1),
    "scatter": ("scatter", 1),
    "all_to_all of lists": ("all-to-all", 1),
    "batch_isend_irecv": ("send-recv", 0.5),
    "async all_reduce and wait": ("all-reduce", 1),
    "async all_reduce and its future": ("all-reduce", 1),
}


class EmptyWork(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result([])
        return future


class EmptyGroup(NamedGroup):
    """The least that a Python backend can cost: torch calls it directly, and it does nothing."""

    supports_coalescing = False

    def allreduce(self, tensors: object, opts: Any) -> EmptyWork | None:
        return EmptyWork() if opts.asyncOp else None

    def barrier(self, *args: object, opts: object = None) -> None:
        return None

    reduce = broadcast = allgather = reduce_scatter = gather = scatter = alltoall = barrier
    all_gather_single = reduce_scatter_single = all_to_all_single = barrier
    _allgather_base = _reduce_scatter_base = alltoall_base = barrier

    def send(self, *args: object) -> EmptyWork:
        return EmptyWork()

    recv = send

    def _get_backend(self, device: object) -> "EmptyGroup":
        return self


def calls_on(group: Any) -> dict[str, Callable[[], object]]:
    rank, count, functions = dist.get_rank(), BYTES // 4, vars(dist)
    whole, other, own = torch.zeros(count), torch.zeros(count), torch.zeros(count // RANKS)
    blocks, more_blocks = ([own.clone() for _ in range(RANKS)] for _ in range(2))
    on_root, peer = blocks if rank == 0 else None, 1 - rank
    start: Any = partial(dist.all_reduce, whole, group=group, async_op=True)
    pair = [dist.P2POp(dist.isend, whole, peer, group), dist.P2POp(dist.irecv, other, peer, group)]

    def call(names: str, *args: object) -> Callable[[], object]:
        """By its newest name, as an older one may first warn that it is deprecated."""
        function = next(functions[name] for name in names.split() if name in functions)
        return partial(function, *args, group=group)

    def exchange() -> None:
        for work in dist.batch_isend_irecv(pair):
            work.wait()

    calls = [
        call("all_reduce", whole),
        call("reduce", whole, 0),
        call("broadcast", whole, 0),
        call("all_gather_single all_gather_into_tensor", whole, own),
        call("reduce_scatter_single reduce_scatter_tensor", own, whole),
        call("all_to_all_single", other, whole),
        call("barrier"),
        call("recv" if rank else "send", whole, peer),
        call("all_gather", blocks, own),
        call("reduce_scatter", own, blocks),
        call("gather", own, on_root, 0),
        call("scatter", own, on_root, 0),
        call("all_to_all", more_blocks, blocks),
        exchange,
        lambda: start().wait(),
        lambda: start().get_future().wait(),
    ]
    return dict(zip(EXCHANGES, calls, strict=True))


def time_us(call: Callable[[], object], finish: Callable[[], object] = lambda: None) -> float:
    """Of the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        call()
    finish()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds) / CALLS_PER_ROUND * 1e6


def run_rank(rounds: int) -> None:
    """Prints each round's times. The calls take turns, so drift in speed affects all alike."""
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    dist.init_process_group("allfold")
    dist.Backend.register_backend("nothing", EmptyGroup, devices=["cpu"])
    ours, empty = calls_on(dist.group.WORLD), calls_on(dist.new_group(backend="nothing"))
    times = [{it: (time_us(ours[it]), time_us(empty[it])) for it in ours} for _ in range(rounds)]
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def output_of(*arguments: str) -> list[Any]:
    output = subprocess.check_output([sys.executable, "-m", *arguments], text=True)
    return [json.loads(line) for line in output.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--run-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.run_rank:
        run_rank(args.rounds)
        return
    launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    [rounds] = output_of(*launcher, __file__, "--run-rank", f"--rounds={args.rounds}")
    collectives = ",".join({collective for collective, _ in EXCHANGES.values()})
    rows = output_of("allfold", "bench", collectives, f"--sizes={BYTES}", "--json")
    exchanges = {row["collective"]: row["median_us"] for row in rows}
    print(
        f"| Call | µs | Over `{BASELINE}` | Empty backend, µs | Exchange, µs | Over that backend |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, (collective, share) in EXCHANGES.items():
        exchange = share * exchanges[collective]
        ours, empty = (median(times[name][side] for times in rounds) for side in (0, 1))
        over_baseline = median(times[name][0] / times[BASELINE][0] for times in rounds)
        over_empty = median((times[name][0] - exchange) / times[name][1] for times in rounds)
        figures = (
            f"{ours:.1f} | {over_baseline:.2f} | {empty:.1f} | {exchange:.2f} | {over_empty:.2f}"
        )
        print(f"| {name} | {figures} |")
    print('\n"Over that backend" is the time less the exchange, divided by the empty backend\'s.')


if __name__ == "__main__":
    main()
