import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from .support import DIST, ROOT, run


@pytest.fixture(scope="session")
def home() -> Iterator[Path]:
    """A folder outside the checkout. It is removed afterwards, since torch is large."""
    with tempfile.TemporaryDirectory() as folder:
        assert not Path(folder).is_relative_to(ROOT)
        yield Path(folder)


@pytest.fixture(scope="session")
def user_env(home: Path) -> dict[str, str]:
    """The variables of a user who has installed the wheel, and has no compiler on `PATH`."""
    run(sys.executable, "-m", "venv", "venv", cwd=home)
    env = {"HOME": str(home), "PATH": str(home / "venv/bin")}
    source = ["--no-index", f"--find-links={DIST}", "--only-binary=:all:"]
    run("pip", "install", *source, "allfold", cwd=home, env=env)
    return env
