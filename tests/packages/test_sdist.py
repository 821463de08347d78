"""The sdist is complete, and its crate works without the features `cuda` and `tls`."""

import os
import shutil
from pathlib import Path

import pytest

from .support import OVER_TCP, PROGRAMS, ROOT, TWO_RANKS, only_file, run

# Kept between runs, so that the dependencies are built once.
TARGET = ROOT / "target/sdist"
MANIFEST = """
[package]
name = "features"
edition = "2024"

[[bin]]
name = "features"
path = "features.rs"

[dependencies]
allfold = {{ path = "{crate}", default-features = false }}
"""


def cargo(*arguments: str, cwd: Path) -> str:
    return run("cargo", *arguments, cwd=cwd, env=os.environ | {"CARGO_TARGET_DIR": str(TARGET)})


@pytest.fixture(scope="module")
def source(home: Path) -> Path:
    # With the archive's old times, cargo would take the last run's results for current.
    run("tar", "--extract", "--touch", "--one-top-level=sdist", "-f", only_file("*.gz"), cwd=home)
    [folder] = (home / "sdist").iterdir()
    return folder


@pytest.fixture(scope="module")
def project(home: Path, source: Path) -> Path:
    """A user's Cargo project, which turns the default features off."""
    folder = home / "project"
    folder.mkdir()
    (folder / "Cargo.toml").write_text(MANIFEST.format(crate=source / "crates/allfold"))
    shutil.copy(PROGRAMS / "features.rs", folder)
    shutil.copy(source / "Cargo.lock", folder)
    return folder


@pytest.fixture(scope="module")
def program(project: Path) -> Path:
    cargo("build", "--quiet", cwd=project)
    return TARGET / "debug/features"


def test_it_has_the_whole_python_package(source: Path) -> None:
    tracked = run("git", "ls-files", "python", "LICENSE", cwd=ROOT).split()
    assert tracked and [name for name in tracked if not (source / name).is_file()] == []


def test_its_crates_compile(source: Path) -> None:
    cargo("check", "--quiet", "--package=allfold-py", cwd=source)


@pytest.mark.parametrize(
    ("features", "expected"), [("", set()), ("cuda", {"cudarc"}), ("tls", {"rustls"})]
)
def test_each_feature_brings_its_own_crate(
    project: Path, features: str, expected: set[str]
) -> None:
    choice = [f"--features=allfold/{features}"] if features else []
    tree = cargo("tree", "--quiet", "--prefix=none", "--format={lib}", *choice, cwd=project)
    assert {"cudarc", "rustls"} & set(tree.split()) == expected


@pytest.mark.parametrize(("settings", "link"), [({}, "shared memory"), (OVER_TCP, "TCP")])
def test_without_the_features_calls_work_and_cuda_is_an_error(
    home: Path, user_env: dict[str, str], program: Path, settings: dict[str, str], link: str
) -> None:
    output = run(*TWO_RANKS, program, cwd=home, env=user_env | settings)
    assert output.count(f"sum over {link}: [3.0]") == 2
    error = "Device: CUDA is not available: allfold was built without its Cargo feature `cuda`"
    assert output.count(error) == 4


@pytest.mark.parametrize("settings", [{}, OVER_TCP], ids=["shm", "tcp"])
def test_without_the_feature_tls_is_an_error(
    home: Path, user_env: dict[str, str], program: Path, settings: dict[str, str]
) -> None:
    env = user_env | settings | {"ALLFOLD_TLS": "1"}
    output = run(*TWO_RANKS, program, cwd=home, env=env, status=1)
    assert output.count("no group: ") == 2 and "sum" not in output
    assert "allfold was built without its Cargo feature `tls`" in output
