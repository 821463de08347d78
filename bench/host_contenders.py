"""The contenders across two hosts. Each measurement has a network and ranks of its own."""

import json
import os
import platform
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import torch_driver
from batches import Trial
from contenders import KEEP_HEAP, OPEN_MPI, ROOT, Failure, median_us, run, taskset
from network import INTERFACE, REMOTE_SHELL, Host, Network, Unavailable
from scenarios import KIB, MIB
from torch_contenders import Job, version_of

STORE_PORT = 29500

# Ranks that only enter a host's network cannot look its name up, which torch's store warns of.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


@contextmanager
def two_hosts(bits_per_second: int | None = None) -> Iterator[list[Host]]:
    try:
        network = Network(2, bits_per_second)
    except Unavailable as error:
        raise Failure(str(error)) from None
    with closing(network):
        yield network.hosts


def run_together(commands: Sequence[Sequence[str]], env: Mapping[str, str] | None = None) -> str:
    """Returns all that they print. The first failure is raised without waiting for the others."""
    pool = ThreadPoolExecutor(len(commands))
    runs = [pool.submit(run, command, env) for command in commands]
    pool.shutdown(wait=False)
    return "".join(ended.result() for ended in as_completed(runs))


@dataclass(frozen=True)
class Wire:
    """What each of two hosts must send in `calls` all-reduces, as one plain TCP stream."""

    bits_per_second: int
    calls: int

    name = "The wire"

    @property
    def settings(self) -> str:
        return f"{self.calls} at a time, {self.bits_per_second} bit/s"

    def prepare(self) -> str:
        return f"in Linux {platform.release()}"

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        driver = [sys.executable, ROOT / "bench/wire_driver.py"]
        with two_hosts(self.bits_per_second) as hosts:
            commands = [
                host.command(*driver, side, hosts[0].address, size * self.calls)
                for host, side in zip(hosts, ["listen", "connect"], strict=True)
            ]
            return median_us(run_together(commands))

    def computed_us(self, size: int) -> float:
        """A frame of 1514 bytes carries 1448 of the stream. Acknowledgements are left out."""
        return size * self.calls * 8 * 1514 / 1448 / self.bits_per_second * 1e6


@dataclass(frozen=True)
class JobOnHosts(Job):
    hosts: Sequence[Host]
    """Each gets an equal run of ranks."""

    def be_rank(self, rank: int, folder: Path) -> None:
        self.hosts[rank * len(self.hosts) // self.ranks].enter()
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
        store = f"tcp://{self.hosts[0].address}:{STORE_PORT}"
        torch_driver.join(self.backend, store, rank, self.ranks)
        us = self.measurement()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            (folder / "result").write_text(json.dumps(us))


def queued_all_reduces(calls: int, size: int, seconds: float) -> list[float]:
    """The microseconds from queueing that many async calls to the end of them all."""
    tensor = torch.empty(calls, size // 4, dtype=torch.float32)
    rows, data = tensor.unbind(), tensor.view(-1).numpy()

    def call() -> None:
        for work in [dist.all_reduce(row, async_op=True) for row in rows]:
            work.wait()

    trial = Trial(dist.get_rank(), dist.get_world_size(), data, data, call, torch_driver.slowest)
    return [trial.median_us(seconds)]


@dataclass(frozen=True)
class ShapedAllReduce:
    """`dist.all_reduce` in place, over slow uplinks: one blocking call, or several queued ones."""

    name: str
    backend: str
    bits_per_second: int
    calls: int

    @property
    def settings(self) -> str:
        return f"{self.calls} at a time, {self.bits_per_second} bit/s"

    def prepare(self) -> str:
        return version_of(self.backend)

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        measurement = partial(torch_driver.all_reduce, size, seconds)
        if self.calls > 1:
            measurement = partial(queued_all_reduces, self.calls, size, seconds)
        with two_hosts(self.bits_per_second) as hosts:
            return JobOnHosts(self.backend, ranks, (), measurement, hosts).run()[0]


@dataclass(frozen=True)
class AllfoldOverTcp:
    """The wheel's `allfold bench`, with one rank on each host and a core for each rank."""

    cpus: Sequence[int]

    name = "allfold"
    settings = "TCP"

    def prepare(self) -> str:
        return version_of("allfold")

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        bench = [sys.executable, "-m", "allfold", "bench", "--join", "--json"]
        bench += [f"--sizes={size}", f"--duration={seconds}"]
        with two_hosts() as hosts:
            env = {
                "WORLD_SIZE": str(ranks),
                "ALLFOLD_STORE": f"{hosts[0].address}:{STORE_PORT}",
                "ALLFOLD_SECRET": secrets.token_hex(),
            }
            commands = [
                host.command(f"RANK={rank}", *taskset([self.cpus[rank]]), *bench)
                for rank, host in enumerate(hosts)
            ]
            return median_us(run_together(commands, env))


# allfold does the same for its own sockets. A namespace may have only the system's, or Reno.
NO_BBR = "cd /proc/sys/net/ipv4; ! grep -q bbr tcp_congestion_control || echo reno > tcp_congestion_control"


def tuned(algorithm: int) -> dict[str, int]:
    """One of Open MPI's all-reduce algorithms, with eager messages of up to 1 MiB."""
    return {
        "coll_tuned_use_dynamic_rules": 1,
        "coll_tuned_allreduce_algorithm": algorithm,
        "coll_tuned_allreduce_algorithm_segmentsize": 512 * KIB,
        "btl_tcp_eager_limit": MIB,
        "btl_tcp_rndv_eager_limit": MIB,
        "btl_tcp_max_send_size": MIB,
    }


# At some sizes these halve the time of the defaults.
TUNINGS = {
    "defaults": {},
    "recursive doubling": tuned(3),
    "segmented ring": tuned(5),
    "Rabenseifner": tuned(6),
}


@dataclass(frozen=True)
class OpenMpiOverTcp:
    """With one rank on each host and a core for each rank."""

    cpus: Sequence[int]
    placement: str
    tuning: str
    """A key of `TUNINGS`."""

    name = OPEN_MPI.name

    @property
    def settings(self) -> str:
        return f"{self.placement}, {self.tuning}"

    def prepare(self) -> str:
        OPEN_MPI.install()
        return OPEN_MPI.version

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        arguments = [str(OPEN_MPI.home / "bin/mpirun"), "--allow-run-as-root", "--bind-to", "none"]
        arguments += ["--prtemca", "plm_ssh_agent", REMOTE_SHELL]
        parameters = {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": INTERFACE}
        for name, value in {**parameters, **TUNINGS[self.tuning]}.items():
            arguments += ["--mca", name, str(value)]
        driver = [str(OPEN_MPI.driver), str(size), str(seconds), self.placement]
        path = f"{OPEN_MPI.home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        with two_hosts() as hosts:
            for host, cpu in zip(hosts, self.cpus, strict=True):
                run(host.command("sh", "-c", NO_BBR))
                arguments += ["--host", host.name, "-n", "1", *taskset([cpu]), *driver, ":"]
            return median_us(run(hosts[0].command(*arguments[:-1]), {**KEEP_HEAP, "PATH": path}))
