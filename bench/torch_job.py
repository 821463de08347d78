"""The ranks of a `python_contenders.Torch`. They are forked, as importing torch takes seconds.

Usage: torch_job.py FOLDER ORDER
"""

import json
import os
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from batches import serve
from network import INTERFACE, Host
from places import core_of, host_of

STORE_PORT = 29600


@dataclass(frozen=True)
class Order:
    function: str
    backend: str
    is_pinned: bool
    ranks: int
    hosts: list[dict[str, Any]]
    """If there are none, the ranks stay here."""


def be_rank(rank: int, folder: Path, order: Order) -> None:
    store = (folder / "store").as_uri()
    if hosts := [Host(**fields) for fields in order.hosts]:
        host_of(rank, order.ranks, hosts).enter()
        # Each job that is alive on these hosts needs a port of its own.
        store = f"tcp://{hosts[0].address}:{STORE_PORT + os.getppid() % 2000}"
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if hosts else "lo"
    if order.is_pinned:
        os.sched_setaffinity(0, [core_of(rank, order.ranks)])
    torch.set_num_threads(1)
    dist.init_process_group(order.backend, init_method=store, rank=rank, world_size=order.ranks)
    serve(folder, rank, pkgutil.resolve_name(order.function))
    dist.barrier()
    dist.destroy_process_group()


def main(folder: str, text: str) -> None:
    order = Order(**json.loads(text))
    start_processes(  # type: ignore[no-untyped-call, unused-ignore]
        be_rank, (Path(folder), order), order.ranks, start_method="fork"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
