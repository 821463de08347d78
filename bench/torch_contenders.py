"""The contenders in torch.distributed. Each job has ranks of its own."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
    measurement: Callable[[], list[float]]

    def run(self) -> list[float]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                start_processes(  # type: ignore[no-untyped-call, unused-ignore]
                    self.be_rank, (folder,), self.ranks, start_method="forkserver"
                )
            except ProcessException as error:
                raise Failure(f"a rank failed on {self.backend}: {error}") from None
            return list(json.loads((folder / "result").read_text()))

    def be_rank(self, rank: int, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if self.cpus:
            os.sched_setaffinity(0, [self.cpus[rank]])
        torch_driver.join(self.backend, (folder / "store").as_uri(), rank, self.ranks)
        us = self.measurement()
        dist.destroy_process_group()
        if rank == 0:
            (folder / "result").write_text(json.dumps(us))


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
        return Job(self.backend, ranks, self.cpus, measurement).run()[0]


@dataclass(frozen=True, eq=False)
class Heat:
    """Contenders that take turns in one job, as they are too close to compare across jobs."""

    backends: dict[str, str]
    """Each contender's by its name, in the order of the times. The first is the default group's."""
    cpus: Sequence[int]
    measurement: Callable[[int, float], list[float]]
    """Takes the size and the seconds."""
    unclaimed: dict[str, float] = field(default_factory=dict)

    @property
    def contenders(self) -> list["InHeat"]:
        return [InHeat(name, self) for name in self.backends]

    def claim(self, name: str, ranks: int, size: int, seconds: float) -> float:
        """The first contender that asks in a round has the job run."""
        if name not in self.unclaimed:
            backend = next(iter(self.backends.values()))
            job = Job(backend, ranks, self.cpus, partial(self.measurement, size, seconds))
            self.unclaimed.update(zip(self.backends, job.run(), strict=True))
        return self.unclaimed.pop(name)


@dataclass(frozen=True)
class InHeat:
    name: str
    heat: Heat

    settings = "taking turns"

    def prepare(self) -> str:
        return version_of(self.heat.backends[self.name])

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        return self.heat.claim(self.name, ranks, size, seconds)
