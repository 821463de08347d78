"""The `mpiexec` of MPICH and of Intel MPI on one host, with no setting."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from contenders.mpi_libraries import INTEL_MPI, MPICH

# Rank r of job j starts only after rank r of the other job has, if r differs from j. So the first
# two ranks to look for each other are of different jobs.
PROGRAM = """
import os, pathlib, sys, time
import allfold

folder, job, rank = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["PMI_RANK"])
(folder / f"started-{job}-{rank}").touch()
if rank != job:
    while not (folder / f"started-{1 - job}-{rank}").exists():
        time.sleep(0.01)
    time.sleep(0.3)
group = allfold.Group.from_env(timeout=120)
(folder / f"jobs-{job}-{rank}").write_text(str(group.all_gather_object(job)))
"""


@pytest.mark.parametrize(
    "mpi",
    [MPICH, pytest.param(INTEL_MPI, marks=pytest.mark.extra_launcher)],
    ids=lambda mpi: mpi.folder,
)
def test_two_jobs_on_one_host_keep_apart(cluster, mpi):
    mpi.install()
    path = {"PATH": f"{mpi.home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    # The shell stays between the launcher and the second job's ranks.
    wrappers = [[], ["sh", "-c", '"$@"; exit $?', "sh"]]

    def launch(job):
        rank = [*wrappers[job], sys.executable, "-c", PROGRAM, cluster.folder, str(job)]
        cluster.run(0, mpi.home / "bin/mpiexec", "-n", "2", *rank, env=path)

    with ThreadPoolExecutor() as pool:
        list(pool.map(launch, range(2)))
    reports = [path.read_text() for path in sorted(cluster.folder.glob("jobs-*"))]
    assert reports == ["[0, 0]", "[0, 0]", "[1, 1]", "[1, 1]"]
