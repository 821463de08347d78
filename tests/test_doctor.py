"""What the wheel's `allfold doctor` says of torch and the backend."""

import os
import platform
import re
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest

import allfold
from time_limits import JOB_TIMEOUT_S

COMMAND = Path(sys.executable).with_name("allfold")
# A torch that knows no backend, and imports at once.
BARE_TORCH = {
    "torch/__init__.py": "__version__ = '2.12.0'",
    "torch/distributed.py": """
Backend = HashStore = object
def is_available(): return True
def init_process_group(name, **_): raise ValueError(f"Unknown backend type {name}")
""",
}
PACKAGE = {"allfold/__init__.py": "__version__ = '0.0.9'"}
ENTRY_POINT = {"allfold-0.0.9.dist-info/entry_points.txt": "[torch.backends]\nallfold = a:b"}


def doctor(*options: str | Path, status: int = 0, **variables: str) -> dict[str, str]:
    """The report's text for each name. No Python is on `PATH`."""
    done = subprocess.run(
        [COMMAND, "doctor", *options],
        env=os.environ | {"PATH": "", "ALLFOLD_IFNAME": "lo"} | variables,
        capture_output=True,
        text=True,
        timeout=JOB_TIMEOUT_S,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    rows = re.split(r"\n(?=\S)", done.stdout)
    return {row[:14].strip(): " ".join(row[14:].split()) for row in rows}


def python_with(folder: Path, files: dict[str, str]) -> Path:
    """A new environment that has only these files installed."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    for name, text in files.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    return folder / "bin/python"


def test_it_gives_the_versions_and_finds_the_backend() -> None:
    report = doctor()
    assert report["allfold"] == allfold.__version__
    assert report["Python"].startswith(f"{platform.python_version()} at {COMMAND.parent}/python")
    assert report["Python"].endswith(f"with allfold {allfold.__version__}")
    assert report["torch"].startswith(metadata.version("torch"))
    assert report["backend"] == "registered by `import torch`, and a group of one forms"


def test_with_autoloading_off_it_depends_on_torch() -> None:
    has_own_entry_points = [int(it) for it in metadata.version("torch").split(".")[:2]] >= [2, 14]
    report = doctor(status=0 if has_own_entry_points else 1, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    words = "only once a program names it" if has_own_entry_points else "AUTOLOAD turns off"
    assert words in report["backend"]


def test_a_torch_that_is_too_old_is_a_failure(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.argv == ['-c']: import torch; torch.__version__ = '2.10.0'"
    )
    report = doctor(status=1, PYTHONPATH=str(tmp_path))
    assert report["torch"] == "2.10.0"
    assert "needs torch 2.11 or later, and this is 2.10.0" in report["backend"]


@pytest.mark.parametrize(
    ("files", "status", "name", "words"),
    [
        (PACKAGE, 0, "backend", "not registered: torch is not installed"),
        (BARE_TORCH, 0, "backend", "not registered: this Python lacks the allfold package"),
        (BARE_TORCH | PACKAGE, 1, "backend", "no entry point for torch"),
        (BARE_TORCH | PACKAGE | ENTRY_POINT, 1, "backend", "TORCH_DEVICE_BACKEND_AUTOLOAD turns"),
        ({"allfold.py": "import gone"}, 1, "Python", "No module named 'gone'"),
        (
            PACKAGE | {"torch.py": "raise RuntimeError('outer') from OSError('inner')"},
            1,
            "torch",
            "raises RuntimeError: outer caused by OSError: inner",
        ),
        ({"torch.py": "import os; os.kill(os.getpid(), 9)"}, 1, "torch", "SIGKILL"),
    ],
)
def test_it_says_why_there_is_no_backend(
    tmp_path: Path, files: dict[str, str], status: int, name: str, words: str
) -> None:
    python = python_with(tmp_path, files)
    report = doctor("--python", python, status=status, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert words in report[name]
    assert report[name].startswith("FAILED") == (status == 1)
