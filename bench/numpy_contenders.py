"""The contenders on NumPy arrays. All run numpy_driver.py, on this Python and its NumPy."""

import sys
from dataclasses import dataclass
from importlib import metadata

from contenders import PEERS, ROOT, Mpi, median_us, run

DRIVER = [sys.executable, str(ROOT / "bench/numpy_driver.py")]
# NumPy would otherwise start a pool of threads, which spin for a while on the ranks' cores.
ONE_THREAD = ["env", "OPENBLAS_NUM_THREADS=1"]

MPI4PY_VERSION = "4.1.2"
MPI4PY_HOME = PEERS / f"mpi4py-{MPI4PY_VERSION}-{sys.implementation.cache_tag}"


@dataclass(frozen=True)
class AllfoldArrays:
    name = "allfold"
    settings = "NumPy"

    def prepare(self) -> str:
        return metadata.version("allfold")

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        launcher = [sys.executable, "-m", "allfold", "run", "-n", str(ranks), "--no-label", "--"]
        arguments = ["allfold", str(size), str(seconds), "in-place"]
        return median_us(run([*launcher, *ONE_THREAD, *DRIVER, *arguments]))


@dataclass(frozen=True)
class Mpi4py:
    mpi: Mpi
    placement: str

    @property
    def name(self) -> str:
        return f"mpi4py on {self.mpi.name}"

    @property
    def settings(self) -> str:
        return self.placement

    def prepare(self) -> str:
        self.mpi.install()
        if not MPI4PY_HOME.exists():
            options = ["--only-binary=:all:", f"--target={MPI4PY_HOME}"]
            run([self.mpi.home / "bin/pip", "install", *options, f"mpi4py=={MPI4PY_VERSION}"])
        return f"{self.mpi.version} (mpi4py {MPI4PY_VERSION})"

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        # mpi4py's wheel chooses its MPI when it is imported.
        library = min((self.mpi.home / "lib").glob("libmpi.so.*"))
        env = [*ONE_THREAD, f"PYTHONPATH={MPI4PY_HOME}", f"MPI4PY_LIBMPI={library}"]
        arguments = ["mpi4py", str(size), str(seconds), self.placement]
        binding = self.mpi.bind_to_cores.split()
        return median_us(self.mpi.launch([*binding, "-n", str(ranks), *env, *DRIVER, *arguments]))
