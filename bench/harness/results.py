"""Holds a scenario's results, and saves and loads them as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.jobs import ROOT, Failure
from harness.scenario import Comparison, Scenario, Table

VERSION = 1
PUBLISHED_FOLDER = ROOT / "bench/results"


@dataclass
class Figures:
    """The measurements of one comparison."""

    sizes: list[int]
    series: dict[str, list[list[float]]] = field(default_factory=dict)
    """By label, size and round; in microseconds, unless the label names another unit."""
    settings: dict[str, list[str]] = field(default_factory=dict)
    """By contender and size."""
    failures: list[str] = field(default_factory=list)


@dataclass
class Results:
    date: str
    commit: str
    machine: str
    rounds: int
    versions: dict[str, str] = field(default_factory=dict)
    comparisons: dict[str, Figures] = field(default_factory=dict)
    """By title."""

    def tables(self, scenario: Scenario) -> Iterator[tuple[Comparison, Table]]:
        """A comparison that these results lack has an empty table."""
        for comparison in scenario.comparisons:
            figures = self.comparisons.get(comparison.title, Figures([]))
            yield comparison, Table(figures.sizes, figures.series, comparison.baselines)

    def save(self, path: Path) -> None:
        """Writes JSON with one line for each comparison, which keeps diffs short."""
        fields = {"version": VERSION, **asdict(self)}
        lines = [
            json.dumps({title: figures}, separators=(",", ":"), ensure_ascii=False)[1:-1]
            for title, figures in fields.pop("comparisons").items()
        ]
        text = json.dumps(fields)[:-1] + ', "comparisons": {\n' + ",\n".join(lines) + "\n}}\n"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def path_of(scenario: Scenario, folder: Path) -> Path:
    return folder / f"{scenario.name}.json"


def load(path: Path) -> Results:
    fields = json.loads(path.read_text(encoding="utf-8"))
    if (version := fields.pop("version", None)) != VERSION:
        raise Failure(f"{path} has format version {version}, and this reads only {VERSION}")
    comparisons = {title: Figures(**it) for title, it in fields.pop("comparisons").items()}
    return Results(**fields, comparisons=comparisons)
