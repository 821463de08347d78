"""What the docs say about the code, where a program can check it."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "crates/allfold/src"


def test_each_folder_imports_only_from_those_below_it():
    layers = re.findall(r"^  (\w+)/ ", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert {*layers, "sim"} == {path.name for path in CORE.iterdir() if path.is_dir()}
    upward = [
        f"{path.relative_to(CORE)} uses {used}"
        for depth, layer in enumerate(layers)
        for path in (CORE / layer).rglob("*.rs")
        if "tests" not in path.relative_to(CORE).with_suffix("").parts
        for used in re.findall(r"crate::(\w+)", re.sub("//.*", "", path.read_text()))
        if used in layers[:depth]
    ]
    assert upward == []


def test_the_page_of_settings_has_every_variable_and_no_other():
    sources = [*CORE.rglob("*.rs"), *(ROOT / "python").rglob("*.py")]
    quoted = re.compile(r'(?<!starts_with\()"(ALLFOLD_\w+)"')
    read = {name for path in sources for name in quoted.findall(path.read_text())}
    assert read == set(re.findall(r"ALLFOLD_\w+", (ROOT / "docs/settings.md").read_text()))
