"""Describes the call that is measured: its collective, size, element type, ranks and link."""

from dataclasses import dataclass
from typing import Literal

KIB = 1 << 10
MIB = 1 << 20
SIZES = (8, KIB, 16 * KIB, 256 * KIB, MIB, 4 * MIB, 25 * MIB, 256 * MIB)
NO_SIZE = (0,)

REDUCTIONS = ("all-reduce", "reduce-scatter", "reduce")
MOVES = ("all-gather", "broadcast", "all-to-all", "send-recv", "gather", "scatter")

Link = Literal["shm", "tcp", "hosts", "gigabit"]
"""Shared memory; TCP over loopback; two hosts; and two hosts with uplinks of 1 Gbit/s."""


@dataclass(frozen=True)
class Case:
    collective: str = "all-reduce"
    size: int = 0
    """In bytes, of the whole array."""
    dtype: str = "f32"
    in_place: bool = True
    ranks: int = 2
    """However many ranks there are, they share two cores."""
    link: Link = "shm"

    @property
    def title(self) -> str:
        facts = [self.collective]
        if self.collective not in ("send-recv", "barrier"):
            facts.append("in place" if self.in_place else "out of place")
        facts += [self.dtype] * (self.dtype != "f32")
        facts += [f"{self.ranks} ranks"] * (self.ranks != 2)
        facts += ["TCP"] * (self.link == "tcp")
        return ", ".join(facts)

    def options(self, seconds: float) -> list[str]:
        """The command-line options for `allfold bench` and drivers/mpi_driver.c."""
        words = [self.collective, f"--sizes={self.size}", f"--dtype={self.dtype}"]
        words += ["--out-of-place"] * (not self.in_place)
        return [*words, f"--duration={seconds}", "--json"]


def placements(collective: str) -> list[bool]:
    """The values of `in_place` that make sense."""
    return {"send-recv": [False], "barrier": [True]}.get(collective, [True, False])


def size_name(size: int) -> str:
    for shift, unit in [(30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if size >= 1 << shift and size % (1 << shift - 1) == 0:
            return f"{size / (1 << shift):g} {unit}"
    return f"{size} B"
