"""The comparisons of `make compare-hosts`, on two hosts that are network namespaces."""

from contenders.allfold_cli import Allfold
from contenders.mpi_libraries import OPEN_MPI
from contenders.mpi_ranks import tuned
from contenders.python_ranks import GLOO, Torch
from contenders.tcp_stream import TcpStream
from contenders.tuning import best_placement
from harness.case import MIB, SIZES, Case
from harness.scenario import OURS, Comparison, Scenario, Target
from harness.targets import mean_ratio, share_of_speed, worst_ratio

QUEUED_CALLS = 16
UNSHAPED = Case(link="hosts")


def shaped(what: str, function: str, size: int, share: float, *more: Target) -> Comparison:
    backends = {OURS: "allfold", "Gloo": "gloo"}
    return Comparison(
        f"{what}, 2 hosts × 2 ranks at 1 Gbit/s",
        Case(ranks=4, link="gigabit"),
        [size],
        [*(Torch(name, function, it, pinned=False) for name, it in backends.items()), TcpStream()],
        [share_of_speed("Share of a plain TCP stream's speed", TcpStream.name, share), *more],
        baselines=[TcpStream.name],
    )


SCENARIOS = [
    Scenario(
        "gigabit",
        "Across hosts at 1 Gbit/s",
        [
            shaped(
                "`dist.all_reduce`",
                "drivers.torch_driver.collective",
                25 * MIB,
                0.92,
                worst_ratio(1.4),
            ),
            shaped(
                f"{QUEUED_CALLS} queued all-reduces",
                "drivers.torch_driver.queued_all_reduces",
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
                [Allfold(), best_placement(tuned(OPEN_MPI, UNSHAPED))],
                [worst_ratio(1), worst_ratio(1.3, least=MIB)],
            ),
            Comparison(
                "`dist.all_reduce`, 2 hosts × 2 ranks, against Gloo",
                Case(ranks=4, link="hosts"),
                [4 * MIB, 25 * MIB],
                [Torch(OURS), GLOO],
                [mean_ratio(2.2), worst_ratio(2)],
            ),
        ],
        rounds=9,
        seconds=0.1,
    ),
]
