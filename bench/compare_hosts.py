#!/usr/bin/env python3
"""Measures allfold across hosts against Gloo, Open MPI and the wire, and prints Markdown tables.

The hosts are network namespaces. Run it as root, with iproute2, and with a Python that has allfold,
torch and NumPy installed.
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
    sys.exit(f"compare_hosts: {sys.executable} cannot import {', '.join(missing)}")

from host_scenarios import comparisons


def parse_arguments() -> tuple[list[Comparison], int, Path]:
    """Returns the comparisons, the number of rounds, and where to save the raw results."""
    known = comparisons()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scenario", choices=known, action="append", help="may be repeated (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument(
        "--sizes", type=parse_sizes, help="of one call, such as 8,1K,25M (default: the scenario's)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=PEERS / "results" / time.strftime("hosts-%Y%m%d-%H%M%S.json"),
        help="file for the raw results (default: under .peers/results/)",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = [known[name] for name in dict.fromkeys(args.scenario or known)]
    if args.sizes:
        chosen = [Comparison(replace(s, sizes=args.sizes), section) for s, section in chosen]
    return chosen, args.rounds, args.output


if __name__ == "__main__":
    main(parse_arguments)
