#!/usr/bin/env python3
"""Measures allfold against other libraries, prints Markdown tables, and saves the results."""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness import report, rounds
from harness.case import NO_SIZE
from harness.jobs import PEERS, Failure
from harness.results import PUBLISHED_FOLDER, path_of
from harness.scenario import Scenario
from scenarios.suites import BY_NAME, SUITES


def parse_sizes(text: str) -> list[int]:
    sizes = set()
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)([KMG]?)", word.strip().upper())
        size = int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]] if match else 0
        if size == 0 or size % 4 != 0:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size in whole f32s, such as 16K")
        sizes.add(size)
    return sorted(sizes)


def parse_arguments() -> tuple[list[Scenario], Path]:
    """Returns what to measure, and the folder for the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(BY_NAME)}")
    add("--suite", choices=SUITES, default="core", help="what runs if no scenario is named")
    add("--rounds", type=int, help="default: each scenario's own")
    add("--sizes", type=parse_sizes, help="such as 8,1K,25M (default: each scenario's own)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--output",
        type=Path,
        default=PEERS / "results" / time.strftime("%Y%m%d-%H%M%S"),
        metavar="FOLDER",
        help="default: a new one under .peers/results/",
    )
    where.add_argument(
        "--publish",
        action="store_const",
        const=PUBLISHED_FOLDER,
        dest="output",
        help="replace these scenarios' results in bench/results/, for `make performance`",
    )
    args = parser.parse_intermixed_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := [name for name in args.names if name not in BY_NAME]:
        parser.error(f"no scenario is called {unknown[0]!r}; there are {', '.join(BY_NAME)}")
    chosen = [BY_NAME[name] for name in dict.fromkeys(args.names)] or SUITES[args.suite]
    return [adjusted(scenario, args.rounds, args.sizes) for scenario in chosen], args.output


def adjusted(scenario: Scenario, count: int | None, sizes: Sequence[int] | None) -> Scenario:
    comparisons = [
        it
        if not sizes or it.has_fixed_sizes or tuple(it.sizes) == NO_SIZE
        else replace(it, sizes=sizes)
        for it in scenario.comparisons
    ]
    scenario = replace(scenario, comparisons=comparisons)
    return replace(scenario, rounds=count, max_large_rounds=count) if count else scenario


def compare(chosen: Sequence[Scenario], folder: Path) -> bool:
    """Returns whether every contender ran. A missed target is no failure."""
    folder.mkdir(parents=True, exist_ok=True)
    print("Times are in microseconds, and medians over the rounds.\n")
    runs = []
    for scenario in chosen:
        start = time.monotonic()
        results = rounds.measure(scenario)
        results.save(path_of(scenario, folder))
        runs.append((scenario, results))
        print(report.section(scenario, results), end="\n\n", flush=True)
        print(f"{scenario.name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    print(f"## Summary\n\n{report.losses(runs)}\n\n{report.targets(runs)}")
    print(f"The results are in {folder}", file=sys.stderr)
    return not any(it.failures for _, results in runs for it in results.comparisons.values())


if __name__ == "__main__":
    try:
        sys.exit(0 if compare(*parse_arguments()) else "compare: some measurements failed")
    except (Failure, OSError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
