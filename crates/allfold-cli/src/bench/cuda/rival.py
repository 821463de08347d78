"""One rank of Gloo or NCCL on CUDA tensors, timed as ../timing.rs and operands.rs time allfold.

rivals.rs starts it with a JSON spec of what to measure. Rank 0 prints one `Figure` for each case.
"""

import json
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

WARM_UP_BATCHES = 2
MIN_BATCHES = 5
MIN_BATCH_SECONDS = 2e-3
MIN_LONG_BATCHES = 3
LONG_BATCH_SECONDS = 20e-3
TIMEOUT = timedelta(seconds=60)
ROOT = 0

DTYPE_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
OP_NAMES = {"and": "BAND", "or": "BOR", "xor": "BXOR"}


def dtype_named(name: str) -> Any:
    prefix = name.rstrip("0123456789")
    return getattr(torch, DTYPE_PREFIXES.get(prefix, prefix) + name.removeprefix(prefix))


def op_named(name: str) -> Any:
    if name == "premul-sum":
        return torch._C._distributed_c10d._make_nccl_premul_sum(1 / dist.get_world_size())
    return getattr(dist.ReduceOp, OP_NAMES.get(name, name.upper()))


def prepare(collective: str, whole: torch.Tensor, op: Any, group: Any) -> Callable[[], object]:
    """One blocking call. It is in place where torch's is."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    other = whole.clone()
    block_len = len(whole) // ranks
    block = other[:block_len]
    blocks = [whole[i * block_len :][:block_len] for i in range(ranks)] if rank == ROOT else None

    def send_recv() -> None:
        if dist.get_backend(group) == "gloo":
            # It would take the device's addresses for the host's, and crash.
            raise RuntimeError("it cannot send CUDA tensors")
        send = dist.P2POp(dist.isend, whole, (rank + 1) % ranks, group)
        recv = dist.P2POp(dist.irecv, other, (rank - 1) % ranks, group)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()

    calls: dict[str, Callable[[], object]] = {
        "all-reduce": lambda: dist.all_reduce(whole, op, group),
        "reduce": lambda: dist.reduce(whole, ROOT, op, group),
        "reduce-scatter": lambda: dist.reduce_scatter_tensor(block, whole, op, group),
        "all-gather": lambda: dist.all_gather_into_tensor(whole, block, group),
        "broadcast": lambda: dist.broadcast(whole, ROOT, group),
        "gather": lambda: dist.gather(block, blocks, ROOT, group),
        "scatter": lambda: dist.scatter(block, blocks, ROOT, group),
        "all-to-all": lambda: dist.all_to_all_single(other, whole, group=group),
        "barrier": lambda: dist.barrier(group),
        "send-recv": send_recv,
    }
    return calls[collective]


def slowest(seconds: float) -> float:
    """The greatest of the ranks' values, so it is also a barrier."""
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def batch(call: Callable[[], object], calls: int) -> float:
    """The seconds that the slowest rank takes for the calls."""
    event: Any = torch.cuda.Event
    start, end = event(enable_timing=True), event(enable_timing=True)
    slowest(0.0)
    start.record()
    start.synchronize()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return slowest(start.elapsed_time(end) / 1e3)


def median_us(call: Callable[[], object], seconds: float) -> float:
    calls = 1
    times: list[float] = []
    skipped, least = 0, MIN_LONG_BATCHES
    while len(times) < skipped + least or sum(times[skipped:]) < seconds:
        times.append(batch(call, calls))
        if times[-1] < LONG_BATCH_SECONDS:
            skipped, least = WARM_UP_BATCHES, MIN_BATCHES
        if times[-1] < MIN_BATCH_SECONDS:
            calls *= 2
            times.clear()
    return median(times[skipped:]) / calls * 1e6


def main(spec: dict[str, Any]) -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # Torch's TCP store would listen on every interface.
    store = f"file://{spec['store']}"
    dist.init_process_group("gloo", store, TIMEOUT, world_size=ranks, rank=rank)
    group = dist.new_group(timeout=TIMEOUT, backend=spec["backend"])
    dtype, op = dtype_named(spec["dtype"]), op_named(spec["op"])

    for collective, length in spec["cases"]:
        call = prepare(collective, torch.ones(length, dtype=dtype, device="cuda"), op, group)
        figure: dict[str, object]
        try:
            call()
        except (RuntimeError, TypeError, ValueError) as refusal:
            figure = {"missing": f"{collective}: {refusal}".splitlines()[0]}
        else:
            figure = {"median_us": median_us(call, spec["seconds"])}
        if rank == 0:
            print(json.dumps(figure), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
