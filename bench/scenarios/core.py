"""The comparisons of `make compare`: `allfold bench` against the MPIs and Gloo, on one host."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from statistics import median
from typing import Any

from contenders.allfold_cli import BEYOND_BUFFER, Allfold
from contenders.mpi_libraries import OPEN_MPI
from contenders.mpi_ranks import tuned, tuned_mpis
from contenders.python_ranks import GLOO, torch_supports
from contenders.tuning import best_placement
from contenders.variant import Variant
from harness.case import KIB, MIB, MOVES, NO_SIZE, REDUCTIONS, SIZES, Case, placements
from harness.scenario import OURS, Comparison, Scenario, Table, Target
from harness.targets import cost, mean_ratio, over_sizes, share_of_speed, share_saved, worst_ratio

EVERY_CALL = (*REDUCTIONS, *MOVES, "barrier")
FEW_SIZES = (KIB, 256 * KIB, 4 * MIB)
LARGE_SIZES = [size for size in SIZES if size >= 256 * KIB]
HUGE = 2560 * MIB
PAUSE = "--pause=0.01"
SHARED = ("--memory=shared",)
FLOOR = "Floor"
IN_GROUP_MEMORY = f"{Case().title}, group memory"


def cases(collectives: Iterable[str], **fields: Any) -> list[Case]:
    """Each collective in each of its placements."""
    return [Case(it, in_place=place, **fields) for it in collectives for place in placements(it)]


def sizes_for(case: Case, sizes: Sequence[int]) -> Sequence[int]:
    return NO_SIZE if case.collective == "barrier" else sizes


def against_mpis(case: Case, *targets: Target, sizes: Sequence[int] = SIZES) -> Comparison:
    contenders = [Allfold(), *tuned_mpis(case)]
    return Comparison(case.title, case, sizes_for(case, sizes), contenders, targets)


def against_all(case: Case) -> Comparison:
    comparison = against_mpis(case, sizes=FEW_SIZES)
    return replace(comparison, contenders=[*comparison.contenders, *[GLOO] * torch_supports(case)])


def floor(*options: str) -> Variant:
    return Variant(Allfold(FLOOR, options), {"collective": "floor"})


def all_reduce() -> Scenario:
    mpis = [best_placement(mpi) for mpi in tuned_mpis(Case())]
    private = Comparison(
        Case().title,
        Case(),
        SIZES,
        [Allfold(), *mpis, floor()],
        [mean_ratio(3), worst_ratio(1.5)],
        baselines=[FLOOR],
    )
    shared = Comparison(
        IN_GROUP_MEMORY,
        Case(),
        LARGE_SIZES,
        [Allfold(options=SHARED), *mpis, floor(*SHARED)],
        [
            mean_ratio(4),
            worst_ratio(2.5),
            cost("Time over the floor's at 4 MiB", FLOOR, 1.5, 4 * MIB),
            cost("Time over the floor's from 25 MiB", FLOOR, 1.15, 25 * MIB, 256 * MIB),
        ],
        baselines=[FLOOR],
    )
    note = "Against allfold's in-place call, each MPI runs in its faster mode, in place or not."
    comparisons = [private, against_mpis(Case(in_place=False)), shared]
    return Scenario("all-reduce", "All-reduce", comparisons, rounds=5, note=note)


def collective(name: str, *targets: Target, note: str = "") -> Scenario:
    comparisons = [against_mpis(case, *targets) for case in cases([name])]
    return Scenario(name, name.capitalize(), comparisons, rounds=5, note=note)


def oversubscribed() -> Scenario:
    case = Case(ranks=4)
    comparison = Comparison(
        "all-reduce, 4 ranks on 2 cores, against Open MPI",
        case,
        SIZES,
        [Allfold(), best_placement(tuned(OPEN_MPI, case))],
        [mean_ratio(1.5), worst_ratio(1)],
    )
    return Scenario("crowded", "All-reduce with more ranks than cores", [comparison])


def group_memory() -> Scenario:
    contenders = [Allfold(options=SHARED), Allfold(f"{OURS}, private memory"), floor(*SHARED)]
    comparisons = [
        Comparison(f"{it.title}, group memory", it, SIZES[3:-1], contenders, baselines=[FLOOR])
        for it in cases(["reduce-scatter", "reduce", "all-gather", "broadcast", "all-to-all"])
        if it.in_place
    ]
    note = "The floor passes over the whole array, which is more than some of these calls must."
    return Scenario("group-memory", "The other calls in group memory", comparisons, note=note)


def bf16() -> Scenario:
    f32 = f"{OURS}, f32"

    def against_f32(name: str, memory: str, *options: str) -> Comparison:
        case = Case(name, dtype="bf16")
        return Comparison(
            f"{case.title}, {memory} memory, beside f32",
            case,
            SIZES,
            [Allfold(options=options), Variant(Allfold(f32, options), {"dtype": "f32"})],
            [share_of_speed("Share of f32's bytes a second, worst size", f32, 0.8)],
        )

    comparisons = [against_f32(name, "private") for name in REDUCTIONS]
    comparisons.append(against_f32("all-reduce", "group", *SHARED))
    return Scenario("bf16", "bf16 beside f32", comparisons, rounds=5)


def asynchronous() -> Scenario:
    blocking, alone, in_turn = f"{OURS}, blocking", "The work alone", f"{OURS}, blocking, then work"

    def extra_us(table: Table) -> float:
        def at(size: int) -> float:
            return median(table.paired(size, operator.sub, OURS, blocking))

        return max(over_sizes(table, at))

    waited = Comparison(
        "Async all-reduce, waited for at once",
        Case(),
        SIZES[:3],
        [Allfold(options=("--queued",)), Allfold(blocking)],
        [Target("Cost over a blocking call, worst size", extra_us, at_most=2, unit=" µs")],
    )
    unwaited = Comparison(
        "Async all-reduce, never waited for, during 10 ms of work",
        Case(),
        [25 * MIB],
        [
            Allfold(options=("--queued", PAUSE)),
            Allfold(in_turn, (PAUSE,)),
            Variant(Allfold(alone, (PAUSE,)), {"collective": "floor", "size": 0}),
        ],
        [share_saved("Share of the call that is hidden", in_turn, alone, 0.8)],
        baselines=[alone],
    )
    note = (
        "All of these are on private memory. The caller's work is a sleep, as for a disk or a GPU: "
        "with no core to spare, nothing could overlap a computation. The caller neither waits nor "
        "polls, and learns of completion from a callback."
    )
    return Scenario("async", "Async calls", [waited, unwaited], rounds=5, note=note)


def huge() -> Scenario:
    def growth(table: Table, label: str, combine: Any) -> float:
        return float(
            median(map(combine, table.rounds(label, HUGE), table.rounds(label, HUGE // 10)))
        )

    comparison = Comparison(
        "all-reduce of ten times the size",
        Case(),
        [HUGE // 10, HUGE],
        [Allfold(reports_memory=True)],
        [
            Target(
                "Time at 2.5 GiB over that at 256 MiB",
                lambda it: growth(it, OURS, operator.truediv),
                at_most=12,
            ),
            # Resident memory differs by some hundred KiB between equal runs.
            Target(
                "More memory beyond the buffer",
                lambda it: growth(it, BEYOND_BUFFER, operator.sub),
                at_most=1,
                unit=" MiB",
            ),
        ],
        baselines=[BEYOND_BUFFER],
        has_fixed_sizes=True,
    )
    note = "The memory is rank 0's peak resident set less its buffer: staging, and the program."
    return Scenario("huge", "2.5 GiB", [comparison], note=note)


def at_few_sizes(name: str, title: str, chosen: Iterable[Case], rounds: int) -> Scenario:
    return Scenario(name, title, [against_all(case) for case in chosen], rounds, seconds=0.01)


FOR_REDUCTIONS = [mean_ratio(2)]
FOR_MOVES = [mean_ratio(1.3), worst_ratio(0.9)]

SCENARIOS = [
    all_reduce(),
    collective("reduce-scatter", *FOR_REDUCTIONS),
    collective("reduce", *FOR_REDUCTIONS),
    collective("all-gather", *FOR_MOVES),
    collective("broadcast", *FOR_MOVES),
    collective("all-to-all", *FOR_MOVES),
    collective(
        "send-recv", mean_ratio(1.2), worst_ratio(0.95), note="The time is that of a round trip."
    ),
    oversubscribed(),
    group_memory(),
    bf16(),
    asynchronous(),
    huge(),
    at_few_sizes(
        "others", "Gather, scatter and barrier", cases(["gather", "scatter", "barrier"]), 3
    ),
    at_few_sizes("bf16-peers", "bf16 against the peers", cases(REDUCTIONS, dtype="bf16"), 3),
    at_few_sizes("four-ranks", "4 ranks on 2 cores", cases(EVERY_CALL, ranks=4), 3),
    at_few_sizes("tcp", "TCP over loopback", cases(EVERY_CALL, link="tcp"), 3),
]

PRODUCT = at_few_sizes(
    "product",
    "Every combination",
    [
        case
        for dtype, ranks, link in product(["f32", "bf16"], [2, 4], ["shm", "tcp"])
        for case in cases(EVERY_CALL, dtype=dtype, ranks=ranks, link=link)
    ],
    3,
)
"""It is slow, and runs only when it is asked for."""
