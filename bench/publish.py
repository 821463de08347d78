#!/usr/bin/env python3
"""Writes docs/performance.md, its tables and its plots from the results in bench/results/."""

import sys
from pathlib import Path

from harness.case import Case
from harness.jobs import ROOT, Failure
from harness.report import Run
from harness.scenario import OURS
from publishing.pages import pages, published_runs
from publishing.plots import BANDWIDTH, LATENCY, LINES, Lines, draw
from scenarios.core import FLOOR, IN_GROUP_MEMORY

PLOTTED = [
    Case("reduce-scatter", in_place=False),
    Case("reduce"),
    Case("all-gather", in_place=False),
    Case("broadcast"),
    Case("all-to-all", in_place=False),
    Case("send-recv"),
]
"""Each in the placement that torch has."""


def draw_all(runs: list[Run], folder: Path) -> None:
    tables = {
        it.title: table for scenario, results in runs for it, table in results.tables(scenario)
    }

    def lines_of(case: Case) -> Lines:
        table = tables.get(case.title)
        return {it: (table, it) for it in LINES if table and it != FLOOR}

    lines = dict(lines_of(Case()))
    if shared := tables.get(IN_GROUP_MEMORY):
        lines |= {f"{OURS}, group memory": (shared, OURS), FLOOR: (shared, FLOOR)}
    folder.mkdir(exist_ok=True)
    # The floor's bandwidth would press the others flat.
    libraries = {name: line for name, line in lines.items() if name != FLOOR}
    panels = [
        ("f32 all-reduce on 2 ranks: latency", LATENCY, lines),
        ("Bandwidth", BANDWIDTH, libraries),
    ]
    draw(folder / "all-reduce.svg", panels, columns=2)
    measured = [case for case in PLOTTED if case.title in tables]
    for name, quantity in {"latency": LATENCY, "bandwidth": BANDWIDTH}.items():
        draw(folder / f"{name}.svg", [(it.title, quantity, lines_of(it)) for it in measured], 3)


if __name__ == "__main__":
    try:
        runs = published_runs()
        for path, text in pages(runs).items():
            path.write_text(text, encoding="utf-8")
        draw_all(runs, ROOT / "docs/plots")
    except (Failure, OSError) as error:
        sys.exit(f"publish: {error}")
