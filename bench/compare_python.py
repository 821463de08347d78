#!/usr/bin/env python3
"""Measures allfold's wheel against Gloo and mpi4py, and prints Markdown tables.

Run it with a Python that has allfold, torch and NumPy installed.
"""

import argparse
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from compare import main, parse_sizes
from contenders import PEERS
from report import Comparison

if missing := [name for name in ["allfold", "numpy", "torch"] if find_spec(name) is None]:
    sys.exit(f"compare_python: {sys.executable} cannot import {', '.join(missing)}")

from python_scenarios import comparisons


def parse_arguments() -> tuple[list[Comparison], int, Path]:
    """Returns the comparisons, the number of rounds, and where to save the raw results."""
    known = comparisons()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scenario", choices=known, action="append", help="may be repeated (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument(
        "--sizes", type=parse_sizes, help="for gloo and numpy, such as 8,1K,25M (default: all)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=PEERS / "results" / time.strftime("python-%Y%m%d-%H%M%S.json"),
        help="file for the raw results (default: under .peers/results/)",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in ["gloo", "numpy"] if args.sizes else []:
        scenario, section = known[name]
        known[name] = Comparison(replace(scenario, sizes=args.sizes), section)
    return [known[name] for name in dict.fromkeys(args.scenario or known)], args.rounds, args.output


if __name__ == "__main__":
    main(parse_arguments)
