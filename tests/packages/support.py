"""Where `make dist` and `make test-dist` put things, and how these tests run commands."""

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"
PROGRAMS = Path(__file__).parent / "programs"
UV_INSTALL = [str(ROOT / ".venvs/uv/bin/uv"), "pip", "install", "--quiet", "--system-certs"]
TWO_RANKS = ["allfold", "run", "-n", "2", "--"]
OVER_TCP = {"ALLFOLD_LINK": "tcp", "ALLFOLD_IFNAME": "lo"}
# Long enough to download torch, or to build the crates.
TIMEOUT_S = 1800


def only_file(pattern: str) -> Path:
    [path] = DIST.glob(pattern)
    return path


def run(
    *command: str | Path, cwd: Path, env: Mapping[str, str] | None = None, status: int = 0
) -> str:
    """Returns what the command wrote to stdout and stderr. `pytest -s` shows it too."""
    print(f"\n$ {shlex.join(map(str, command))}")
    done = subprocess.run(
        command,
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )
    print(done.stdout, end="")
    assert done.returncode == status
    return done.stdout
