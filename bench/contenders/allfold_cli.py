"""Measures allfold by running the `allfold bench` command."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.case import MIB, Case
from harness.jobs import ROOT, Command, Failure, first_answer, run
from harness.scenario import OURS, Contender
from harness.topology import ONLY_LOOPBACK, core_of, env, host_of, hosts_of, taskset, two_cores

BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/allfold"
STORE_PORT = 29500
BEYOND_BUFFER = "Memory beyond the buffer (MiB)"


@dataclass(frozen=True)
class Allfold(Contender):
    """The command starts in milliseconds, so each measurement launches new ranks."""

    name: str = OURS
    options: tuple[str, ...] = ()
    reports_memory: bool = False

    def prepare(self) -> Mapping[str, str]:
        if not BINARY.exists():
            raise Failure(f"{BINARY} is missing: run `cargo build --release`")
        return {OURS: run([BINARY, "--version"]).split()[-1]}

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        row = first_answer(*self._commands(case, seconds))
        figures = {self.name: row["median_us"]}
        if self.reports_memory:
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
