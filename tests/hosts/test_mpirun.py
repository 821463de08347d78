"""Open MPI's mpirun on two hosts."""

import os
import sys

import pytest

from contenders.mpi_libraries import OPEN_MPI
from harness.network import REMOTE_SHELL

from .cluster import HERE, SECRET, STORE


@pytest.mark.parametrize(("mapping", "layout"), [("slot", [0, 0, 1, 1]), ("node", [0, 1, 0, 1])])
def test_array_ranks(cluster, mapping, layout):
    OPEN_MPI.install()
    programs = OPEN_MPI.home / "bin"
    cluster.run(
        0,
        *[programs / "mpirun", "--allow-run-as-root", "--prtemca", "plm_ssh_agent", REMOTE_SHELL],
        *["--host", "host0:2,host1:2", "--map-by", mapping, "--bind-to", "none"],
        *["-x", "ALLFOLD_STORE", "-x", "ALLFOLD_SECRET"],
        *[sys.executable, HERE / "array_rank.py", cluster.folder],
        env=STORE | SECRET | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
    )
    cluster.assert_one_job(layout)
