"""The contenders in torch.distributed. Each measurement has ranks of its own."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from multiprocessing import set_forkserver_preload
from pathlib import Path

import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

import torch_driver
from contenders import Failure

# Importing torch takes seconds, so ranks are forked from a process that has done only that.
set_forkserver_preload(["torch", "torch._dynamo"])


@dataclass(frozen=True)
class Job:
    backend: str
    ranks: int
    cpus: Sequence[int]
    """One for each rank. If empty, the ranks are not pinned."""
    measurement: Callable[[], float]

    def run(self) -> float:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                start_processes(  # type: ignore[no-untyped-call, unused-ignore]
                    self.be_rank, (folder,), self.ranks, start_method="forkserver"
                )
            except ProcessException as error:
                raise Failure(f"a rank failed on {self.backend}: {error}") from None
            return float((folder / "result").read_text())

    def be_rank(self, rank: int, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if self.cpus:
            os.sched_setaffinity(0, [self.cpus[rank]])
        torch_driver.join(self.backend, (folder / "store").as_uri(), rank, self.ranks)
        us = self.measurement()
        dist.destroy_process_group()
        if rank == 0:
            (folder / "result").write_text(str(us))


def version_of(backend: str) -> str:
    if backend == "allfold":
        return metadata.version("allfold")
    return f"in torch {metadata.version('torch')}"


@dataclass(frozen=True)
class AllReduce:
    """`dist.all_reduce`, in place and blocking."""

    name: str
    backend: str
    cpus: Sequence[int]

    @property
    def settings(self) -> str:
        return "pinned" if self.cpus else "not pinned"

    def prepare(self) -> str:
        return version_of(self.backend)

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        measurement = partial(torch_driver.all_reduce, size, seconds)
        return Job(self.backend, ranks, self.cpus, measurement).run()


@dataclass(frozen=True)
class TrainingStep:
    """One model and a fixed number of steps, on ranks that are not pinned, as torchrun's aren't."""

    name: str
    backend: str
    with_ddp: bool

    settings = "training step"

    def prepare(self) -> str:
        return version_of(self.backend)

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        measurement = partial(torch_driver.training_step, self.with_ddp)
        return Job(self.backend, ranks, (), measurement).run()
