"""The programs that are measured: how each is installed, set up and started."""

import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / ".peers"
TIMEOUT_S = 600

# Without these, an MPI faults its scratch memory in anew on every call.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


class Failure(Exception):
    """A step of the comparison failed. The message is for the user."""


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
    """Runs `command` with `env` added to the environment, and returns its stdout."""
    words = [str(word) for word in command]
    try:
        process = subprocess.Popen(
            words,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    except OSError as error:
        raise Failure(f"cannot start {words[0]}: {error.strerror}") from None
    with process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise Failure(f"{shlex.join(words)} took over {TIMEOUT_S} s") from None
        finally:
            # Not SIGKILL: a launcher needs the chance to take its ranks along.
            process.terminate()
    if process.returncode != 0:
        raise Failure(f"{shlex.join(words)} failed:\n{stdout}{stderr}")
    return stdout


def median_us(stdout: str) -> float:
    """The figure in the one JSON line that the driver and `allfold bench` print."""
    lines = [line for line in stdout.splitlines() if line.startswith("{")]
    if len(lines) != 1:
        raise Failure(f"expected one result, and got:\n{stdout}")
    return float(json.loads(lines[0])["median_us"])


def taskset(cpus: Sequence[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))]


class Contender(Protocol):
    """One library with one choice of settings. Equal contenders are measured once."""

    @property
    def name(self) -> str:
        """The library. The best of its contenders stands for it."""

    @property
    def settings(self) -> str:
        """What sets this contender apart from the library's others."""

    def prepare(self) -> str:
        """Installs what is missing, and returns the library's version."""

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        """Returns the microseconds per call at `size` bytes."""


@dataclass(frozen=True)
class Allfold:
    binary: Path
    memory: str
    cpus: tuple[int, ...] = ()
    """The CPUs that the ranks must share. If empty, each rank has a core."""

    name = "allfold"

    @property
    def settings(self) -> str:
        return f"{self.memory} memory"

    def prepare(self) -> str:
        if not self.binary.exists():
            raise Failure(f"{self.binary} is missing: run `cargo build --release`")
        return run([self.binary, "--version"]).split()[-1]

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        confined = taskset(self.cpus) if self.cpus else []
        options = [f"--ranks={ranks}", f"--sizes={size}", f"--duration={seconds}"]
        options += [f"--memory={self.memory}", "--json"]
        return median_us(run([*confined, self.binary, "bench", *options]))


@dataclass(frozen=True, eq=False)
class Mpi:
    """An MPI from PyPI, in an environment of its own."""

    name: str
    home: Path
    version: str
    packages: Sequence[str]
    options: str
    """For `mpiexec`. With `env`, they keep all traffic in shared memory and on loopback."""
    bind_to_cores: str
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def driver(self) -> Path:
        return self.home / "driver"

    def install(self) -> None:
        requirements = [f"{package}=={self.version}" for package in self.packages]
        stamp = self.home / "installed.txt"
        if not stamp.exists() or stamp.read_text().split() != requirements:
            print(f"installing {self.name} {self.version}", file=sys.stderr)
            run([sys.executable, "-m", "venv", "--clear", self.home])
            run([self.home / "bin/pip", "install", "--only-binary=:all:", *requirements])
            stamp.write_text("\n".join(requirements))

        source = ROOT / "bench/driver.c"
        if not self.driver.exists() or self.driver.stat().st_mtime < source.stat().st_mtime:
            lib = self.home / "lib"
            paths = [f"-I{self.home / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}"]
            run(["cc", "-O2", *paths, source, "-lmpi", "-o", self.driver])

    def launch(self, arguments: Sequence[str]) -> str:
        path = f"{self.home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        command = [str(self.home / "bin/mpiexec"), *self.options.split(), *arguments]
        return run(command, {**KEEP_HEAP, **self.env, "PATH": path})


OPEN_MPI = Mpi(
    name="Open MPI",
    home=PEERS / "openmpi",
    version="5.0.11",
    packages=["openmpi"],
    options="--allow-run-as-root --mca pml ob1 --mca btl self,sm",
    bind_to_cores="--bind-to core",
)
MPICH = Mpi(
    name="MPICH",
    home=PEERS / "mpich",
    version="5.0.2",
    packages=["mpich"],
    options="-launcher fork -iface lo -hosts 127.0.0.1",
    bind_to_cores="-bind-to core",
    env={"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"},
)
INTEL_MPI = Mpi(
    name="Intel MPI",
    home=PEERS / "impi",
    version="2021.18.1",
    packages=["impi-rt", "impi-devel"],
    options="-bootstrap fork -iface lo",
    bind_to_cores="-genv I_MPI_PIN_DOMAIN core -genv I_MPI_PIN_ORDER compact",
    env={"I_MPI_FABRICS": "shm", "I_MPI_ROOT": str(PEERS / "impi")},
)
# Intel MPI exists only for x86-64.
MPIS = [OPEN_MPI, MPICH] + ([INTEL_MPI] if platform.machine() == "x86_64" else [])

PLACEMENTS = ["in-place", "out-of-place"]


@dataclass(frozen=True)
class BoundMpi:
    """An MPI with a core for each rank."""

    mpi: Mpi
    placement: str

    @property
    def name(self) -> str:
        return self.mpi.name

    @property
    def settings(self) -> str:
        return self.placement

    def prepare(self) -> str:
        self.mpi.install()
        return self.mpi.version

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        driver = [str(self.mpi.driver), str(size), str(seconds), self.placement]
        binding = self.mpi.bind_to_cores.split()
        return median_us(self.mpi.launch([*binding, "-n", str(ranks), *driver]))


@dataclass(frozen=True)
class YieldingOpenMpi:
    """Open MPI with more ranks than `cpus`."""

    placement: str
    cpus: tuple[int, ...]
    bound: bool
    """Whether each CPU has a fixed share of the ranks, or the scheduler moves them."""

    name = OPEN_MPI.name

    @property
    def settings(self) -> str:
        return f"{self.placement}, {'bound' if self.bound else 'unbound'}"

    def prepare(self) -> str:
        OPEN_MPI.install()
        return OPEN_MPI.version

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        arguments = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
        for rank in range(ranks):
            cpus = [self.cpus[rank * len(self.cpus) // ranks]] if self.bound else self.cpus
            driver = [str(OPEN_MPI.driver), str(size), str(seconds), self.placement]
            arguments += ["-n", "1", *taskset(cpus), *driver, ":"]
        return median_us(OPEN_MPI.launch(arguments[:-1]))
