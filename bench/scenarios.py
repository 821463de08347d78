"""What is compared with what, and the target for each comparison."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from contenders import (
    MPIS,
    PLACEMENTS,
    Allfold,
    BoundMpi,
    Contender,
    Failure,
    YieldingOpenMpi,
)

KIB = 1 << 10
MIB = 1 << 20
SIZES = [8, KIB, 16 * KIB, 256 * KIB, MIB, 4 * MIB, 25 * MIB, 256 * MIB]


@dataclass(frozen=True)
class Scenario:
    title: str
    ranks: int
    sizes: Sequence[int]
    ours: Contender
    peers: Sequence[Contender]
    target_mean: float
    """For the geometric mean, over the sizes, of the best peer's time divided by ours."""
    target_least: float
    """For that ratio at every size."""

    @property
    def contenders(self) -> list[Contender]:
        return [self.ours, *self.peers]


def scenarios(binary: Path) -> dict[str, Scenario]:
    """Every scenario by its name, with `binary` as the `allfold` command."""
    bound_mpis = [BoundMpi(mpi, placement) for mpi in MPIS for placement in PLACEMENTS]
    cpus = two_cores()
    return {
        "private": Scenario(
            title="f32 all-reduce, 2 ranks, private memory",
            ranks=2,
            sizes=SIZES,
            ours=Allfold(binary, "private"),
            peers=bound_mpis,
            target_mean=3,
            target_least=1.5,
        ),
        "shared": Scenario(
            title="f32 all-reduce, 2 ranks, allfold in shared memory",
            ranks=2,
            sizes=[size for size in SIZES if size >= 256 * KIB],
            ours=Allfold(binary, "shared"),
            peers=bound_mpis,
            target_mean=4,
            target_least=2.5,
        ),
        "crowded": Scenario(
            title="f32 all-reduce, 4 ranks on 2 cores, against a yielding Open MPI",
            ranks=4,
            sizes=SIZES,
            ours=Allfold(binary, "private", cpus),
            peers=[
                YieldingOpenMpi(placement, cpus, bound)
                for placement in PLACEMENTS
                for bound in (True, False)
            ],
            target_mean=1.5,
            target_least=1,
        ),
    }


def two_cores() -> tuple[int, ...]:
    """Two CPUs that we may use, and that are not threads of one core."""
    cpu_of_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cpu_of_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cpu_of_core) < 2:
        raise Failure("the comparison needs two cores")
    return tuple(cpu_of_core.values())[:2]
