"""What is compared across two hosts, which are network namespaces."""

from case import MIB, SIZES, Case
from contenders import Allfold, Wire
from mpi_contenders import tuned
from mpis import OPEN_MPI
from python_contenders import Torch
from scenario import OURS, Comparison, Scenario, Target
from selection import in_either_place
from targets import share_of_speed, worst_ratio

QUEUED_CALLS = 16
UNSHAPED = Case(link="hosts")


def shaped(what: str, function: str, size: int, share: float, *more: Target) -> Comparison:
    backends = {OURS: "allfold", "Gloo": "gloo"}
    return Comparison(
        f"{what}, 2 hosts × 2 ranks at 1 Gbit/s",
        Case(ranks=4, link="gigabit"),
        [size],
        [*(Torch(name, function, it, pinned=False) for name, it in backends.items()), Wire()],
        [share_of_speed("Share of the wire", Wire.name, share), *more],
        beside=[Wire.name],
    )


SCENARIOS = [
    Scenario(
        "gigabit",
        "Across hosts at 1 Gbit/s",
        [
            shaped(
                "`dist.all_reduce`", "torch_driver.collective", 25 * MIB, 0.92, worst_ratio(1.4)
            ),
            shaped(
                f"{QUEUED_CALLS} queued all-reduces",
                "torch_driver.queued_all_reduces",
                QUEUED_CALLS * MIB,
                0.9,
            ),
        ],
        rounds=7,
        note="The uplinks are shaped by `tc tbf`. The wire is a plain two-way TCP stream of the same "
        "bytes. The size of the queued calls is their total.",
    ),
    Scenario(
        "unshaped",
        "Across hosts, unshaped",
        [
            Comparison(
                "all-reduce, 2 hosts × 1 rank, against Open MPI",
                UNSHAPED,
                SIZES,
                [Allfold(), in_either_place(tuned(OPEN_MPI, UNSHAPED))],
                [worst_ratio(1), worst_ratio(1.3, least=MIB)],
            )
        ],
        rounds=9,
        seconds=0.1,
    ),
]
