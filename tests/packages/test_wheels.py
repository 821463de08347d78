"""The wheels are fit for an index, and work where there is no Rust."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from .support import DIST, OVER_TCP, PROGRAMS, ROOT, TWO_RANKS, UV_INSTALL, only_file, run

QEMU = ROOT / ".venvs/emulator/host/usr/bin/qemu-aarch64-static"
ARM_ROOT = ROOT / ".venvs/emulator/arm64"


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_auditwheel_confirms_the_tag(cpu: str) -> None:
    tag = f"manylinux_2_17_{cpu}"
    wheel = only_file(f"allfold-*-cp310-abi3-*{tag}*.whl")
    report = run(sys.executable, "-m", "auditwheel", "show", wheel.name, cwd=DIST)
    assert f'is consistent with the following platform tag: "{tag}"' in " ".join(report.split())


def test_an_index_can_show_the_metadata() -> None:
    files = sorted(path.name for path in DIST.iterdir())
    assert len(files) == 3
    run(sys.executable, "-m", "twine", "--no-color", "check", "--strict", *files, cwd=DIST)


def test_the_x86_wheel_trains(home: Path, user_env: dict[str, str]) -> None:
    torch = f"torch=={os.environ['TEST_TORCH']}.*"
    run(*UV_INSTALL, "--python=venv", torch, "numpy", cwd=home)
    report = run("allfold", "doctor", cwd=home, env=user_env)
    assert re.search(r"^backend +registered by `import torch`", report, re.MULTILINE)

    shutil.copy(PROGRAMS / "train.py", home)
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = run(*launcher, "train.py", cwd=home, env=user_env)
    assert all(f"rank {rank} of 2 trained on allfold" in output for rank in range(2))


@pytest.fixture(scope="module")
def arm_python(home: Path, user_env: dict[str, str]) -> list[str | Path]:
    """The command line of an emulated Python that has the aarch64 wheel and NumPy."""
    python: list[str | Path] = [QEMU, "-L", ARM_ROOT, "-E", f"PYTHONPATH={home / 'arm'}"]
    python.append(ARM_ROOT / "usr/bin/python3")
    version = run(*python, "--version", cwd=home, env=user_env).split()[1]
    target = ["--python-platform=aarch64-manylinux_2_28", f"--python-version={version}"]
    wheel = only_file("*_aarch64.whl")
    run(*UV_INSTALL, "--python=venv", "--target=arm", *target, wheel, "numpy", cwd=home)
    return python


@pytest.mark.parametrize(
    "settings", [{}, OVER_TCP, OVER_TCP | {"ALLFOLD_TLS": "1"}], ids=["shm", "tcp", "tls"]
)
def test_the_aarch64_wheel_all_reduces_under_emulation(
    home: Path, user_env: dict[str, str], arm_python: list[str | Path], settings: dict[str, str]
) -> None:
    # An emulated process cannot start another without binfmt_misc, so the launcher is x86-64's.
    output = run(
        *TWO_RANKS, *arm_python, PROGRAMS / "all_reduce.py", cwd=home, env=user_env | settings
    )
    assert output.count("on aarch64: every sum is right") == 2
