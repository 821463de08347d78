"""Starts the ranks of a `contenders.python_ranks.Torch`, by forking: importing torch is slow.

Usage: run_driver.py torch_job FOLDER SPEC, where SPEC is a `JobSpec` as JSON.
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

from drivers.timing import serve
from harness.network import INTERFACE, Host
from harness.topology import core_of, host_of

STORE_PORT = 29600


@dataclass(frozen=True)
class JobSpec:
    function: str
    backend: str
    is_pinned: bool
    ranks: int
    hosts: list[dict[str, Any]]
    """If there are none, the ranks stay here."""


def run_rank(rank: int, folder: Path, spec: JobSpec) -> None:
    store = (folder / "store").as_uri()
    if hosts := [Host(**fields) for fields in spec.hosts]:
        host_of(rank, spec.ranks, hosts).enter()
        # Each job that is alive on these hosts needs a port of its own.
        store = f"tcp://{hosts[0].address}:{STORE_PORT + os.getppid() % 2000}"
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if hosts else "lo"
    if spec.is_pinned:
        os.sched_setaffinity(0, [core_of(rank, spec.ranks)])
    torch.set_num_threads(1)
    dist.init_process_group(spec.backend, init_method=store, rank=rank, world_size=spec.ranks)
    serve(folder, rank, pkgutil.resolve_name(spec.function))
    dist.barrier()
    dist.destroy_process_group()


def main(folder: str, text: str) -> None:
    spec = JobSpec(**json.loads(text))
    start_processes(  # type: ignore[no-untyped-call, unused-ignore]
        run_rank, (Path(folder), spec), spec.ranks, start_method="fork"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
