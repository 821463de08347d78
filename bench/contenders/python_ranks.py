"""Measures the libraries whose ranks are Python programs: torch backends, NumPy and mpi4py."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata

from contenders.mpi_ranks import MpiRanks
from contenders.tuning import BestOf
from harness.case import Case
from harness.jobs import FOLDER, PEERS, Command, Failure, ask, python_driver, run
from harness.scenario import OURS, Contender
from harness.topology import ONLY_LOOPBACK, env, hosts_of, taskset, two_cores

# Loading a model and warming it up happen within a request.
TIMEOUT_S = 240
# NumPy would otherwise start a pool of threads, which spin for a while on the ranks' cores.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": 1}
MPI4PY_VERSION = "4.1.2"
MPI4PY_HOME = PEERS / f"mpi4py-{MPI4PY_VERSION}-{sys.implementation.cache_tag}"


def versions_of(*packages: str) -> dict[str, str]:
    try:
        return {package: metadata.version(package) for package in packages}
    except metadata.PackageNotFoundError as error:
        raise Failure(f"this Python lacks {error.name}: {sys.executable}") from None


def ask_python(name: str, command: Command, case: Case, seconds: float) -> Mapping[str, float]:
    """Sends one request to the ranks, which answer in `drivers.timing.serve`."""
    request = json.dumps({"case": asdict(case), "seconds": seconds})
    figures = ask(command, case.ranks, request, TIMEOUT_S)["us"]
    return figures if isinstance(figures, dict) else {name: figures}


@dataclass(frozen=True)
class Torch(Contender):
    """Ranks of torch.distributed, with one thread each. They cannot reach a network."""

    name: str
    function: str = "drivers.torch_driver.collective"
    """Each rank calls it with the case and the seconds. It returns our figure, or several by label."""
    backend: str = "allfold"
    """The backend of the default group."""
    pinned: bool = True
    packages: tuple[str, ...] = ()
    """Those whose versions are recorded, besides torch and allfold."""
    variables: Mapping[str, object] = field(default_factory=dict)

    def prepare(self) -> Mapping[str, str]:
        ours = [OURS] if self.backend == OURS else []
        return versions_of(*ours, "torch", *self.packages)

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        hosts = hosts_of(case.link)
        job = {"function": self.function, "backend": self.backend, "is_pinned": self.pinned}
        spec = json.dumps({**job, "ranks": case.ranks, "hosts": list(map(asdict, hosts))})
        # Ranks that only enter a host's network cannot look its name up, which torch warns of.
        quiet = {"HF_HUB_OFFLINE": 1, "TORCH_CPP_LOG_LEVEL": "ERROR"}
        place = [*([] if hosts else ONLY_LOOPBACK), *taskset(*two_cores())]
        place += env({**ONE_THREAD, **quiet, **self.variables})
        driver: Command = [*python_driver("torch_job"), FOLDER, spec]
        return ask_python(self.name, [*place, *driver], case, seconds)

    def settings(self, case: Case) -> str:
        return "" if self.backend == "allfold" else "pinned" if self.pinned else "not pinned"


# Gloo has threads of its own, which may do better when they can move.
GLOO = BestOf([Torch("Gloo", backend="gloo", pinned=pinned) for pinned in (True, False)])


def torch_supports(case: Case) -> bool:
    """Each of torch's collectives is either in place or out of place, and never both."""
    return case.in_place == (case.collective in ("all-reduce", "reduce", "broadcast", "barrier"))


@dataclass(frozen=True)
class AllfoldArrays(Contender):
    """The array API, on NumPy arrays."""

    name: str = OURS
    driver: str = "numpy_driver"

    def prepare(self) -> Mapping[str, str]:
        return versions_of("allfold", "numpy")

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        launcher = [sys.executable, "-m", "allfold", "run", f"-n{case.ranks}", "--no-label", "--"]
        place = env({**ONE_THREAD, "ALLFOLD_LINK": "tcp" if case.link == "tcp" else "auto"})
        driver: Command = [*python_driver(self.driver), "allfold", FOLDER]
        command = [*ONLY_LOOPBACK, *place, *launcher, *driver]
        return ask_python(self.name, command, case, seconds)


@dataclass(frozen=True)
class Mpi4py(MpiRanks):
    """An MPI through mpi4py, on NumPy arrays."""

    driver: str = "numpy_driver"

    def prepare(self) -> Mapping[str, str]:
        versions = super().prepare()
        if not MPI4PY_HOME.exists():
            options = ["--only-binary=:all:", f"--target={MPI4PY_HOME}"]
            run([self.mpi.home / "bin/pip", "install", *options, f"mpi4py=={MPI4PY_VERSION}"])
        return {**versions, "mpi4py": MPI4PY_VERSION}

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        # mpi4py's wheel chooses its MPI when it is imported.
        library = min((self.mpi.home / "lib").glob("libmpi.so.*"))
        place = env({**ONE_THREAD, "PYTHONPATH": MPI4PY_HOME, "MPI4PY_LIBMPI": library})
        command = self.launch(case, [*place, *python_driver(self.driver), "mpi4py", FOLDER])
        return ask_python(self.name, command, case, seconds)
