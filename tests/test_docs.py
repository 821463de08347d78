"""What the docs say about the code, where a program can check it."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "crates/allfold/src"


def test_the_page_of_settings_has_every_variable_and_no_other():
    sources = [*CORE.rglob("*.rs"), *(ROOT / "python").rglob("*.py")]
    quoted = re.compile(r'(?<!starts_with\()"(ALLFOLD_\w+)"')
    read = {name for path in sources for name in quoted.findall(path.read_text())}
    assert read == set(re.findall(r"ALLFOLD_\w+", (ROOT / "docs/settings.md").read_text()))
