"""`allfold bench`, the bare wire, and any contender on another case."""

import os
import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from case import MIB, Case
from jobs import ROOT, Command, Failure, run, started
from places import ONLY_LOOPBACK, core_of, env, host_of, hosts_of, taskset, two_cores
from scenario import OURS, Contender

BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/allfold"
STORE_PORT = 29500
BEYOND_BUFFER = "Memory beyond the buffer (MiB)"


def first_answer(*commands: Command) -> Any:
    """Runs the commands side by side."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started(command)) for command in commands]
        return processes[0].answer()


@dataclass(frozen=True)
class Allfold(Contender):
    """It starts in milliseconds, so each measurement has ranks of its own."""

    name: str = OURS
    options: tuple[str, ...] = ()
    tells_memory: bool = False

    def prepare(self) -> Mapping[str, str]:
        if not BINARY.exists():
            raise Failure(f"{BINARY} is missing: run `cargo build --release`")
        return {OURS: run([BINARY, "--version"]).split()[-1]}

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        row = first_answer(*self._commands(case, seconds))
        figures = {self.name: row["median_us"]}
        if self.tells_memory:
            figures[BEYOND_BUFFER] = (row["peak_resident_bytes"] - case.size) / MIB
        return figures

    def _commands(self, case: Case, seconds: float) -> list[Command]:
        bench = [str(BINARY), "bench", *case.options(seconds), *self.options]
        if not (hosts := hosts_of(case.link)):
            place = [*ONLY_LOOPBACK, *taskset(*two_cores())]
            link = env({"ALLFOLD_LINK": "tcp" if case.link == "tcp" else "auto"})
            return [[*place, *link, *bench, f"--ranks={case.ranks}"]]
        job = {
            "WORLD_SIZE": case.ranks,
            "ALLFOLD_STORE": f"{hosts[0].address}:{STORE_PORT}",
            "ALLFOLD_SECRET": secrets.token_hex(),
        }
        return [
            host_of(rank, case.ranks, hosts).command(
                *env({**job, "RANK": rank}), *taskset(core_of(rank, case.ranks)), *bench, "--join"
            )
            for rank in range(case.ranks)
        ]


@dataclass(frozen=True)
class Wire(Contender):
    """What each of two hosts must send in an all-reduce, as one plain TCP stream."""

    name: str = "The wire"

    def prepare(self) -> Mapping[str, str]:
        return {}

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        hosts, driver = hosts_of(case.link), [sys.executable, ROOT / "bench/wire_driver.py"]
        commands = [
            host.command(*driver, side, hosts[0].address, case.size)
            for host, side in zip(hosts, ["listen", "connect"], strict=True)
        ]
        return {self.name: first_answer(*commands)["median_us"]}


@dataclass(frozen=True)
class Variant(Contender):
    """A contender on a case that differs from the comparison's."""

    contender: Contender
    changes: Mapping[str, Any]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.contender.name

    def prepare(self) -> Mapping[str, str]:
        return self.contender.prepare()

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        return self.contender.measure(replace(case, **self.changes), seconds)

    def settings(self, case: Case) -> str:
        own = self.contender.settings(replace(case, **self.changes))
        return f"{own}, out of place" if self.changes.get("in_place") is False else own
