"""Imports run one way in the Rust sources, at every level of folders."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

from rust_imports import by_folder, imports

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "crates/allfold/src"


def circles(source):
    found = []
    for folder, entries in by_folder(imports(source)).items():
        try:
            TopologicalSorter(entries).prepare()
        except CycleError as error:
            found.append(f"{'/'.join(folder)}: {' -> '.join(reversed(error.args[1]))}")
    return found


@pytest.mark.parametrize("crate", sorted(path.name for path in (ROOT / "crates").iterdir()))
def test_no_files_or_folders_import_each_other_in_a_circle(crate):
    assert circles(ROOT / "crates" / crate / "src") == []


def test_a_circle_is_found_through_a_re_export(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/mod.rs").write_text("mod x;\nmod y;\npub use x::X;\n")
    (tmp_path / "a/x.rs").write_text("pub struct X;\n")
    (tmp_path / "a/y.rs").write_text("use crate::{b::B};\n")
    (tmp_path / "b.rs").write_text("use crate::a::X;\n")
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\n")
    assert circles(tmp_path) in ([": a -> b -> a"], [": b -> a -> b"])


def test_each_layer_imports_only_from_those_below_it_in_the_manual():
    page = (ROOT / "docs/internals/architecture.md").read_text()
    listing = page.split("crates/allfold/src/\n")[1].split("```")[0]
    layers = re.findall(r"^  (\w+)/ ", listing, re.MULTILINE)
    assert set(layers) == {path.name for path in CORE.iterdir() if path.is_dir()}
    entries = by_folder(imports(CORE))[()]
    upward = {it: entries.get(it, set()) & {*layers[:depth]} for depth, it in enumerate(layers)}
    assert {layer: used for layer, used in upward.items() if used} == {}
