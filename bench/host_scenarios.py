"""What is compared with what across hosts, the target for each comparison, and its table."""

from statistics import median

import report
from contenders import PLACEMENTS
from host_contenders import TUNINGS, AllfoldOverTcp, OpenMpiOverTcp, ShapedAllReduce, Wire
from python_scenarios import ratio
from report import Cell, Comparison, Times, against, size_name, table_row, time_text
from scenarios import MIB, SIZES, Scenario, two_cores
from selection import BestOf

GIGABIT = 10**9
QUEUED_CALLS = 16
TARGET_OVER_GLOO = 1.4


def comparisons() -> dict[str, Comparison]:
    cpus = two_cores()
    settings = [OpenMpiOverTcp(cpus, place, tuning) for place in PLACEMENTS for tuning in TUNINGS]
    tcp = Scenario(
        title="f32 all-reduce, 2 hosts x 1 rank, unshaped TCP, against Open MPI",
        ranks=2,
        sizes=SIZES,
        ours=AllfoldOverTcp(cpus),
        peers=[BestOf(settings)],
        target_mean=1.3,
        target_least=1,
    )
    blocking = shaped("f32 `dist.all_reduce`", 1, 25 * MIB, 0.92)
    queued = shaped(f"{QUEUED_CALLS} queued f32 all-reduces", QUEUED_CALLS, MIB, 0.9)
    return {
        "wire": Comparison(blocking, wire_section),
        "queued": Comparison(queued, wire_section),
        "tcp": Comparison(tcp, tcp_section),
    }


def shaped(what: str, calls: int, size: int, share_of_wire: float) -> Scenario:
    return Scenario(
        title=f"{what}, 2 hosts x 2 ranks, uplinks at 1 Gbit/s",
        ranks=4,
        sizes=[size],
        ours=ShapedAllReduce("allfold", "allfold", GIGABIT, calls),
        peers=[ShapedAllReduce("Gloo", "gloo", GIGABIT, calls), Wire(GIGABIT, calls)],
        target_mean=share_of_wire,
        target_least=share_of_wire,
    )


def wire_section(scenario: Scenario, times: Times) -> str:
    wire = scenario.peers[-1]
    assert isinstance(wire, Wire)
    heading = ["Size", "allfold", "Gloo", "The wire", "The wire, computed"]
    heading += ["Gloo over allfold", "Share of the wire", "Share in single rounds"]
    lines = [f"## {scenario.title}", "", table_row(heading), table_row(["--:"] * len(heading))]
    over_gloo, shares = [], []
    for size in scenario.sizes:
        ours, gloo, stream = (
            list(times[Cell(scenario.ranks, size, c)]) for c in scenario.contenders
        )
        by_round = [a / b for a, b in zip(stream, ours, strict=True)]
        over_gloo.append(ratio(gloo, ours))
        shares.append(median(by_round))
        row = [
            size_name(size),
            *map(time_text, [median(ours), median(gloo), median(stream), wire.computed_us(size)]),
            f"{over_gloo[-1]:.2f}x",
            f"{shares[-1]:.1%}",
            f"{min(by_round):.1%} to {max(by_round):.1%}",
        ]
        lines.append(table_row(row))

    share, target = min(shares), scenario.target_least
    verdict = f"target {target:.0%}: {'met' if share >= target else 'NOT MET'}"
    lines += ["", f"- Share of the measured wire: {share:.1%} ({verdict})"]
    if wire.calls == 1:
        lines.append(f"- Gloo's time over allfold's: {against(min(over_gloo), TARGET_OVER_GLOO)}")
    return "\n".join(lines)


def tcp_section(scenario: Scenario, times: Times) -> str:
    (peer,) = scenario.peers
    assert isinstance(peer, BestOf)

    def over_peer(size: int) -> float:
        ours, theirs = (list(times[Cell(scenario.ranks, size, c)]) for c in scenario.contenders)
        return ratio(theirs, ours)

    # The targets here are for single sizes, so the line on the mean makes way.
    lines = [line for line in report.section(scenario, times).split("\n") if "mean" not in line]
    if large := [over_peer(size) for size in scenario.sizes if size >= MIB]:
        lines.append(f"- Worst size from 1 MiB up: {against(min(large), scenario.target_mean)}")
    picks = (f"{size_name(size)}: {pick.settings}" for size, pick in peer.picks.items())
    lines.append(f"- {peer.name}'s settings: {'; '.join(picks)}")
    return "\n".join(lines)
