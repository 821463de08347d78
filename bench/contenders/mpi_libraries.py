"""Describes the three MPIs: how to install and launch each, and the settings that tuning tries."""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.case import KIB, MIB
from harness.jobs import PEERS, ROOT, run

Variables = Mapping[str, object]

# Without these, an MPI faults its scratch memory in anew on every call.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 1 << 36}


@dataclass(frozen=True)
class Mpi:
    """An MPI from PyPI, installed in a virtual environment of its own."""

    name: str
    folder: str
    version: str
    packages: Sequence[str]
    options: str
    """For `mpiexec`, as are the next two."""
    bound: str
    unbound: str
    yielding: Variables
    """For more ranks than cores."""
    shm: Mapping[str, Variables]
    """Settings by their names, the defaults first."""
    tcp: Mapping[str, Variables]
    oversubscribed: Sequence[str] = ()
    """The settings that tuning tries with more ranks than cores."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """Variables that name a path in its folder."""

    @property
    def home(self) -> Path:
        return PEERS / self.folder

    @property
    def driver(self) -> Path:
        return self.home / "driver"

    @property
    def variables(self) -> Variables:
        path = f"{self.home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        paths = {name: self.home / inside for name, inside in self.paths.items()}
        return {**KEEP_HEAP, **paths, "PATH": path}

    def install(self) -> None:
        requirements = [f"{package}=={self.version}" for package in self.packages]
        stamp = self.home / "installed.txt"
        if not stamp.exists() or stamp.read_text().split() != requirements:
            print(f"installing {self.name} {self.version}", file=sys.stderr)
            run([sys.executable, "-m", "venv", "--clear", self.home])
            run([self.home / "bin/pip", "install", "--only-binary=:all:", *requirements])
            stamp.write_text("\n".join(requirements))

        source = ROOT / "bench/drivers/mpi_driver.c"
        if not self.driver.exists() or self.driver.stat().st_mtime < source.stat().st_mtime:
            lib = self.home / "lib"
            paths = [f"-I{self.home / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}"]
            run(["cc", "-O3", "-march=native", *paths, source, "-lmpi", "-o", self.driver])


def mca(**parameters: object) -> dict[str, object]:
    return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}


def algorithms(segment: int, **numbers: int) -> Variables:
    """Open MPI's algorithms by collective. `ompi_info --param coll tuned --level 9` names them."""
    chosen = {f"coll_tuned_{name}_algorithm": number for name, number in numbers.items()}
    segments = {f"{parameter}_segmentsize": segment for parameter in chosen}
    return mca(coll_tuned_use_dynamic_rules=1, **chosen, **segments)


SM = mca(pml="ob1", btl="self,sm")
SM_EAGER = {**SM, **mca(btl_sm_eager_limit=32 * KIB, btl_sm_fbox_size=64 * KIB)}
TCP = mca(pml="ob1", btl="self,tcp")
TCP_EAGER = {
    **TCP,
    **mca(btl_tcp_eager_limit=MIB, btl_tcp_rndv_eager_limit=MIB, btl_tcp_max_send_size=MIB),
}
PIPELINES = {"allreduce": 5, "reduce": 3, "bcast": 3, "reduce_scatter_block": 2}
HALVING = {"allreduce": 6, "reduce": 7, "bcast": 8, "reduce_scatter_block": 3}
DIRECT = {"allreduce": 3, "reduce": 1, "bcast": 1, "reduce_scatter_block": 4, "alltoall": 2}

OPEN_MPI = Mpi(
    name="Open MPI",
    folder="openmpi",
    version="5.0.11",
    packages=["openmpi"],
    options="--allow-run-as-root",
    bound="--bind-to core",
    unbound="--oversubscribe --bind-to none",
    yielding=mca(mpi_yield_when_idle=1),
    shm={
        "defaults": SM,
        "eager, no single copy": {**SM_EAGER, **mca(smsc="^cma")},
        "eager, direct": {**SM_EAGER, **algorithms(0, **DIRECT)},
        "eager, pipelines": {**SM_EAGER, **algorithms(256 * KIB, **PIPELINES)},
        "eager, halving": {**SM_EAGER, **algorithms(0, **HALVING)},
        "UCX": mca(pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any", btl="self")
        | {"UCX_TLS": "self,sm"},
    },
    tcp={
        "defaults": TCP,
        "eager, direct": {**TCP_EAGER, **algorithms(0, **DIRECT)},
        "eager, pipelines": {**TCP_EAGER, **algorithms(512 * KIB, **PIPELINES)},
        "eager, halving": {**TCP_EAGER, **algorithms(0, **HALVING)},
    },
    oversubscribed=["defaults", "eager, no single copy", "eager, pipelines", "eager, halving"],
)


def cvars(**values: object) -> Variables:
    return {f"MPIR_CVAR_{name}": value for name, value in values.items()}


LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
NOT_LOCAL = {**LOOPBACK, **cvars(NOLOCAL=1, CH4_NETMOD="ofi")}
MESSAGES = cvars(DEVICE_COLLECTIVES="none", REDUCE_SCATTER_BLOCK_INTRA_ALGORITHM="pairwise")
LARGE_CELLS = cvars(
    CH4_CMA_ENABLE=0, CH4_SHM_POSIX_IQUEUE_CELL_SIZE=64 * KIB, CH4_PACK_BUFFER_SIZE=64 * KIB
)
SHARED_BUFFERS = cvars(
    **{f"{it}_POSIX_INTRA_ALGORITHM": "release_gather" for it in ["BCAST", "REDUCE", "ALLREDUCE"]},
    **{f"{it}_INTRANODE_BUFFER_TOTAL_SIZE": 256 * KIB for it in ["BCAST", "REDUCE"]},
)

MPICH = Mpi(
    name="MPICH",
    folder="mpich",
    version="5.0.2",
    packages=["mpich"],
    options="-launcher fork -iface lo -hosts 127.0.0.1",
    bound="-bind-to core",
    unbound="-bind-to none",
    # Set to yield and to throttle, it still takes 4 to 200 ms a call when oversubscribed, so it
    # is left out of those comparisons.
    yielding={},
    shm={
        "defaults": LOCAL,
        "messages": {**LOCAL, **MESSAGES},
        "messages, no single copy": {**LOCAL, **MESSAGES, **LARGE_CELLS},
        "large shared buffers": {**LOCAL, **SHARED_BUFFERS},
    },
    # Its UCX finds no way between two ranks over loopback.
    tcp={"defaults": NOT_LOCAL, "messages": {**NOT_LOCAL, **MESSAGES}},
)


def adjusted(**numbers: int) -> Variables:
    return {f"I_MPI_ADJUST_{name}": number for name, number in numbers.items()}


SHM = {"I_MPI_FABRICS": "shm"}
SKYLAKE = {**SHM, "I_MPI_SHM": "skx_avx2"}
# Whatever the fabric, its collectives would use shared memory of their own.
OFI = {**LOOPBACK, "I_MPI_FABRICS": "ofi", "I_MPI_COLL_INTRANODE": "pt2pt"}
EXCHANGES = adjusted(ALLREDUCE=2, REDUCE=5, BCAST=1, ALLTOALL=2, ALLGATHER=3, REDUCE_SCATTER=2)

INTEL_MPI = Mpi(
    name="Intel MPI",
    folder="impi",
    version="2021.18.1",
    packages=["impi-rt", "impi-devel"],
    options="-bootstrap fork -iface lo",
    bound="-genv I_MPI_PIN_DOMAIN core -genv I_MPI_PIN_ORDER compact",
    unbound="-genv I_MPI_PIN off",
    yielding={"I_MPI_THREAD_YIELD": 2, "I_MPI_SPIN_COUNT": 1},
    shm={
        "defaults": SHM,
        "Broadwell's copies": {**SHM, "I_MPI_SHM": "bdw_avx2"},
        "Skylake's copies": SKYLAKE,
        "exchanges": {**SKYLAKE, **EXCHANGES},
    },
    tcp={"defaults": OFI, "exchanges": {**OFI, **EXCHANGES}},
    # With its own algorithms, an oversubscribed reduce of 256 KiB takes 100 ms or more.
    oversubscribed=["exchanges"],
    paths={"I_MPI_ROOT": ".", "LD_LIBRARY_PATH": "lib", "FI_PROVIDER_PATH": "lib"},
)

# Intel MPI exists only for x86-64.
MPIS = [OPEN_MPI, MPICH] + ([INTEL_MPI] if platform.machine() == "x86_64" else [])
