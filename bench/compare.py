#!/usr/bin/env python3
"""Measures allfold against Open MPI, MPICH and Intel MPI, and prints Markdown tables."""

import argparse
import json
import os
import platform
import random
import re
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import report
from contenders import PEERS, ROOT, Failure
from report import Cell, Comparison, Times
from scenarios import Scenario, scenarios

SECONDS_PER_MEASUREMENT = 0.1
SCRIPT = Path(sys.argv[0]).stem


def parse_sizes(text: str) -> list[int]:
    sizes = set()
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)([KMG]?)", word.strip().upper())
        size = int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]] if match else 0
        if size == 0 or size % 4 != 0:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size in whole f32s, such as 16K")
        sizes.add(size)
    return sorted(sizes)


def parse_arguments(
    description: str | None, known: Mapping[str, Comparison], rounds: int
) -> tuple[list[Comparison], int, Path]:
    """Returns the comparisons, the number of rounds, and where to save the raw results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--scenario", choices=known, action="append", help="may be repeated (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=rounds, help=f"default: {rounds}")
    parser.add_argument(
        "--sizes", type=parse_sizes, help="such as 8,1K,25M (default: the scenario's own)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=PEERS / "results" / f"{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}.json",
        help="file for the raw results (default: under .peers/results/)",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = [known[name].at(args.sizes) for name in dict.fromkeys(args.scenario or known)]
    chosen = [comparison for comparison in chosen if comparison.scenario.sizes]
    if not chosen:
        parser.error("every size is below the scenario's smallest")
    return chosen, args.rounds, args.output


def schedule(chosen: Sequence[Scenario], rounds: int) -> list[Cell]:
    """The order of measuring.

    A machine's speed drifts, so within a round all contenders at one size run next to each
    other, in an order that changes from round to round.
    """
    cells = [Cell(s.ranks, size, c) for s in chosen for size in s.sizes for c in s.contenders]
    distinct = sorted(dict.fromkeys(cells), key=lambda cell: (cell.ranks, cell.size))
    heats = [list(heat) for _, heat in groupby(distinct, lambda cell: (cell.ranks, cell.size))]
    shuffler = random.Random(0)
    return [
        cell for _ in range(rounds) for heat in heats for cell in shuffler.sample(heat, len(heat))
    ]


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def measure(cells: Sequence[Cell]) -> Times:
    times: dict[Cell, list[float]] = {}
    try:
        for done, cell in enumerate(cells):
            ranks, size, contender = cell
            where = f"{ranks} ranks, {report.size_name(size)}"
            show_progress(f"{done}/{len(cells)} {where}: {contender.name}")
            us = contender.measure(ranks, size, SECONDS_PER_MEASUREMENT)
            times.setdefault(cell, []).append(us)
    finally:
        show_progress("")
    return times


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {len(os.sched_getaffinity(0))} CPUs, Linux {platform.release()}"


def raw_results(times: Times) -> list[dict[str, object]]:
    return [
        {
            "ranks": ranks,
            "bytes": size,
            "library": contender.name,
            "settings": contender.settings,
            "median_us_by_round": by_round,
        }
        for (ranks, size, contender), by_round in times.items()
    ]


def run_comparisons(chosen: Sequence[Comparison], rounds: int, output: Path) -> None:
    """Measures, prints the report and saves the raw results."""
    output.parent.mkdir(parents=True, exist_ok=True)
    measured = [comparison.scenario for comparison in chosen]
    versions = {c.name: c.prepare() for scenario in measured for c in scenario.contenders}
    machine = describe_machine()
    times = measure(schedule(measured, rounds))

    print(f"- Machine: {machine}")
    print(f"- Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}")
    print(f"- Rounds: {rounds}. Times are medians over the rounds, in microseconds unless stated.")
    for scenario, section, _ in chosen:
        print(f"\n{section(scenario, times)}")

    raw = {"machine": machine, "versions": versions, "results": raw_results(times)}
    output.write_text(json.dumps(raw, indent=1) + "\n")
    print(f"\nRaw results are in {output}", file=sys.stderr)


def require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        sys.exit(f"{SCRIPT}: {sys.executable} cannot import {', '.join(missing)}")


def main(description: str | None, known: Mapping[str, Comparison], rounds: int) -> None:
    """The whole of a comparing script."""
    try:
        run_comparisons(*parse_arguments(description, known, rounds))
    except (Failure, OSError) as error:
        sys.exit(f"{SCRIPT}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def comparisons() -> dict[str, Comparison]:
    binary = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/allfold"
    return {
        name: Comparison(scenario, report.section, least_size=min(scenario.sizes))
        for name, scenario in scenarios(binary).items()
    }


if __name__ == "__main__":
    main(__doc__, comparisons(), rounds=5)
