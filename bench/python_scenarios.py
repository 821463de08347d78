"""What is compared with what from Python, the target for each comparison, and its table."""

from statistics import median

import report
from contenders import MPIS, PLACEMENTS
from numpy_contenders import AllfoldArrays, Mpi4py
from report import Cell, Comparison, Times, against, table_row, time_text
from scenarios import SIZES, Scenario, two_cores
from torch_contenders import AllReduce, Heat
from torch_driver import BATCH, LAYERS, WIDTH, all_reduce_and_nothing, training_steps


def comparisons() -> dict[str, Comparison]:
    cpus = two_cores()
    gloo = Scenario(
        title="f32 `dist.all_reduce`, 2 ranks, against Gloo",
        ranks=2,
        sizes=SIZES,
        ours=AllReduce("allfold", "allfold", cpus),
        # Gloo has threads of its own, which may do better when they can move.
        peers=[AllReduce("Gloo", "gloo", cpus), AllReduce("Gloo", "gloo", ())],
        target_mean=20,
        target_least=4,
    )
    backends = {"allfold": "allfold", "Empty backend": "empty"}
    ours, *peers = Heat(backends, cpus, all_reduce_and_nothing).contenders
    overhead = Scenario(
        title="`dist.all_reduce` of 8 bytes, against a Python backend that does nothing",
        ranks=2,
        sizes=[8],
        ours=ours,
        peers=peers,
        target_mean=1 / 2,
        target_least=1 / 2,
    )
    # These ranks are not pinned, as torchrun's aren't.
    backends = {"allfold": "allfold", "Gloo": "gloo", "No DDP": "none"}
    ours, *peers = Heat(backends, (), training_steps).contenders
    ddp = Scenario(
        title=f"A DDP step: {LAYERS} linear layers of {WIDTH} x {WIDTH}, batch {BATCH}, 2 ranks",
        ranks=2,
        sizes=[LAYERS * (WIDTH + 1) * WIDTH * 4],
        ours=ours,
        peers=peers,
        target_mean=1.25,
        target_least=1.25,
    )
    numpy = Scenario(
        title="f32 all-reduce of a NumPy array, 2 ranks, against mpi4py",
        ranks=2,
        sizes=SIZES,
        ours=AllfoldArrays(),
        peers=[Mpi4py(mpi, placement) for mpi in MPIS for placement in PLACEMENTS],
        target_mean=1,
        target_least=1,
    )
    return {
        "gloo": Comparison(gloo, gloo_section),
        "overhead": Comparison(overhead, overhead_section, least_size=None),
        "ddp": Comparison(ddp, ddp_section, least_size=None),
        "numpy": Comparison(numpy, report.section),
    }


def gloo_section(scenario: Scenario, times: Times) -> str:
    return (
        f"{report.section(scenario, times)}\n"
        "- Gloo has several threads for each rank. With few cores to run them, its small calls are\n"
        "  far slower than on a large machine, and these ratios are higher."
    )


def overhead_section(scenario: Scenario, times: Times) -> str:
    table, (ours, empty) = single_size_table(scenario, times, "Microseconds per call", 1)
    cost, most = ratio(ours, empty), 1 / scenario.target_least
    verdict = f"target {most:g}x at most: {'met' if cost <= most else 'NOT MET'}"
    return (
        f"{table}\n\n"
        f"- allfold's time over the empty backend's: {cost:.2f}x ({verdict})\n"
        f"- That ratio in single rounds: {ratio_range(ours, empty)}"
    )


def ddp_section(scenario: Scenario, times: Times) -> str:
    table, (ours, gloo, alone) = single_size_table(scenario, times, "Milliseconds per step", 1000)
    return (
        f"{table}\n\n"
        f"- Gloo's time over allfold's: {against(ratio(gloo, ours), scenario.target_least)}\n"
        f"- That ratio in single rounds: {ratio_range(gloo, ours)}\n"
        f"- Gloo's time over that without DDP: {ratio(gloo, alone):.2f}x"
    )


def ratio(these: list[float], those: list[float]) -> float:
    """Times drift between rounds, so only those of one round are divided."""
    return median(a / b for a, b in zip(these, those, strict=True))


def ratio_range(these: list[float], those: list[float]) -> str:
    ratios = [a / b for a, b in zip(these, those, strict=True)]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def single_size_table(
    scenario: Scenario, times: Times, heading: str, us_per_unit: float
) -> tuple[str, list[list[float]]]:
    """A table with a row for each contender, and the times of each in every round."""
    (size,) = scenario.sizes
    lines = [f"## {scenario.title}", "", table_row(["", heading, "In single rounds"])]
    lines.append(table_row(["---", "--:", "--:"]))
    by_contender = []
    for contender in scenario.contenders:
        rounds = [us / us_per_unit for us in times[Cell(scenario.ranks, size, contender)]]
        by_contender.append(rounds)
        spread = f"{time_text(min(rounds))} to {time_text(max(rounds))}"
        lines.append(table_row([contender.name, time_text(median(rounds)), spread]))
    return "\n".join(lines), by_contender
