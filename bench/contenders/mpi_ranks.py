"""Measures an MPI by launching drivers/mpi_driver.c under its `mpiexec`."""

from collections.abc import Mapping
from dataclasses import dataclass

from contenders.mpi_libraries import MPIS, Mpi, mca
from contenders.tuning import BestOf
from harness.case import Case
from harness.jobs import FOLDER, Command, ask
from harness.network import INTERFACE, REMOTE_SHELL
from harness.scenario import Contender
from harness.topology import ONLY_LOOPBACK, core_of, env, host_of, hosts_of, taskset, two_cores


@dataclass(frozen=True)
class MpiRanks(Contender):
    mpi: Mpi
    setting: str
    is_pinned: bool = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.mpi.name

    def prepare(self) -> Mapping[str, str]:
        self.mpi.install()
        return {self.mpi.name: self.mpi.version}

    def settings(self, case: Case) -> str:
        return self.setting if self.is_pinned else f"{self.setting}, not pinned"

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        command = self.launch(case, [self.mpi.driver, "--serve", FOLDER])
        return {self.name: ask(command, case.ranks, " ".join(case.options(seconds)))["median_us"]}

    def launch(self, case: Case, program: Command) -> Command:
        """Across hosts, this works for Open MPI only."""
        mpi, hosts = self.mpi, hosts_of(case.link)
        variables = {**mpi.variables, **(mpi.shm if case.link == "shm" else mpi.tcp)[self.setting]}
        variables |= mca(btl_tcp_if_include=INTERFACE if hosts else "lo")
        variables |= mpi.yielding if case.ranks > 2 else {}
        launcher = [*env(variables), str(mpi.home / "bin/mpiexec"), *mpi.options.split()]
        if case.ranks == 2 and not hosts:
            return [*ONLY_LOOPBACK, *launcher, *mpi.bound.split(), "-n", "2", *program]

        launcher += mpi.unbound.split()
        launcher += ["--prtemca", "plm_ssh_agent", REMOTE_SHELL] if hosts else []
        for rank in range(case.ranks):
            cpus = [core_of(rank, case.ranks)] if self.is_pinned else two_cores()
            launcher += ["--host", host_of(rank, case.ranks, hosts).name] if hosts else []
            launcher += ["-n", "1", *taskset(*cpus), *map(str, program), ":"]
        return hosts[0].command(*launcher[:-1]) if hosts else [*ONLY_LOOPBACK, *launcher[:-1]]


def tuned(mpi: Mpi, case: Case, kind: type[MpiRanks] = MpiRanks) -> Contender:
    """The MPI with the best of its settings for the case's link and ranks."""
    known = mpi.shm if case.link == "shm" else mpi.tcp
    settings = [it for it in known if case.ranks == 2 or it in mpi.oversubscribed]
    unpinned = [kind(mpi, settings[0], is_pinned=False)] if case.ranks > 2 else []
    return BestOf([*(kind(mpi, setting) for setting in settings), *unpinned])


def tuned_mpis(case: Case) -> list[Contender]:
    return [tuned(mpi, case) for mpi in MPIS if case.ranks == 2 or mpi.oversubscribed]
