"""The allfold halves of examples/ports/. bench/ports.py runs their mpi4py twins too."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from time_limits import JOB_TIMEOUT_S

PORTS = Path(__file__).resolve().parents[2] / "examples/ports"


def run(example, ranks, *options):
    launcher = [sys.executable, "-m", "allfold", "run", f"-n{ranks}", "--no-label", "--"]
    command = [*launcher, sys.executable, "-B", PORTS / f"{example}_allfold.py", *options]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=JOB_TIMEOUT_S, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def solve_alone(example, *arguments):
    return runpy.run_path(str(PORTS / f"{example}.py"))["solve_alone"](*arguments)


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_the_plate_has_the_same_bits_as_in_one_process(link, monkeypatch):
    if link == "tcp":
        monkeypatch.setenv("ALLFOLD_LINK", link)
    assert run("heat", 3, "--side=20", "--steps=100") == solve_alone("heat", 20, 100)


@pytest.mark.parametrize(("width", "tasks"), [(10, 1000), (5000, 2)])
def test_the_workers_find_the_primes_below_ten_thousand(width, tasks):
    summary = run("primes", 4, f"--width={width}", f"--tasks={tasks}")
    assert summary.startswith("1229 primes") and summary == solve_alone("primes", 10_000, 1)
