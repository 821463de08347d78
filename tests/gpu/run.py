"""Tests and measures gpu-bundle/ on this machine's GPUs, and ends with a table.

The exit status is 1 if a check failed. A missed speed target only shows in the table.
"""

import argparse
import asyncio
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from runner import checks, speeds, summary
from runner.setup import setup
from runner.step import Row, Step, Verdict

# Phases run one after another, and the steps of a phase side by side. Each has a limit in seconds,
# and these add up to less than 10 minutes.
PHASES = [
    (60, ["setup"]),
    (60, ["essentials"]),
    (50, ["ddp-step"]),
    (180, ["rust", "python", "sanitizer"]),
    (30, ["fold"]),
    (110, ["all-reduce"]),
    (70, ["others"]),
]
CHOICES = [name for _, names in PHASES[1:] for name in names]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"of {', '.join(CHOICES)}; the default is all")
    add("--logs", type=Path, default="target/gpu-test", help="the folder for each step's log")
    add("--limit", type=float, metavar="SECONDS", help="for each step, in place of its own")
    add("--rust", type=shlex.split, default="", metavar="WORDS", help="for the Rust test runner")
    add("--pytest", type=shlex.split, default="", metavar="WORDS", help="as in --pytest='-k ddp'")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(CHOICES):
        parser.error(f"there is no step {min(unknown)!r}: choose from {', '.join(CHOICES)}")
    return options


def environment(site: Path, scratch: Path) -> dict[str, str]:
    """Ours, with the bundle's wheel ahead of any other allfold."""

    def with_first(name: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return {
        **os.environ,
        "PYTHONPATH": with_first("PYTHONPATH", site),
        "PATH": with_first("PATH", site / "bin"),
        "PYTHONUNBUFFERED": "1",
        # For the flight records.
        "XDG_STATE_HOME": str(scratch),
    }


async def run_steps(options: argparse.Namespace, logs: Path, scratch: Path) -> list[Row]:
    site = scratch / "site"
    bodies: dict[str, Callable[[Step], Awaitable[None]]] = {
        "setup": partial(setup, site=site),
        "essentials": checks.essentials,
        "ddp-step": speeds.ddp_step,
        "rust": partial(checks.rust, words=options.rust),
        "python": partial(checks.python, words=options.pytest),
        "sanitizer": checks.sanitizer,
        "fold": speeds.fold,
        "all-reduce": speeds.all_reduce,
        "others": speeds.others,
    }

    async def run_step(name: str, seconds: float) -> list[Row]:
        step = Step(logs / f"{name}.log", seconds, environment(site, scratch))
        step.log.write_text("")
        await bodies[name](step)
        print(f"{name} ended after {time.monotonic() - step.started:.0f} s", flush=True)
        if name == "essentials":
            print(summary.table(step.rows, time.monotonic() - step.started), flush=True)
        return step.rows

    chosen = ["setup", *(options.steps or CHOICES)]
    rows: list[Row] = []
    for seconds, names in PHASES:
        steps = [run_step(name, options.limit or seconds) for name in names if name in chosen]
        for more in await asyncio.gather(*steps):
            rows += more
    return rows


def main() -> int:
    options = parse()
    logs = options.logs.resolve()
    os.chdir(Path(__file__).resolve().parents[2])
    if not checks.RUST_TESTS.exists():
        sys.exit(f"{checks.RUST_TESTS} is missing: `make gpu-bundle` builds it")
    logs.mkdir(parents=True, exist_ok=True)
    # The commands have sessions of their own, so it is for us to end them, as on Ctrl-C.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)

    start = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            rows = asyncio.run(run_steps(options, logs, Path(scratch)))
        except KeyboardInterrupt:
            sys.exit("interrupted")
    table = summary.table(rows, time.monotonic() - start)
    (logs / "table.txt").write_text(f"{table}\n")
    print(f"{summary.evidence(rows)}\nThe logs are in {logs}.\n\n{table}")
    return int(any(row.verdict is Verdict.FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
