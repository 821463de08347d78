"""Turns the measured times into Markdown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean, median
from typing import NamedTuple

from contenders import Contender
from scenarios import Scenario


class Cell(NamedTuple):
    """What is measured once in each round."""

    ranks: int
    size: int
    contender: Contender


Times = Mapping[Cell, Sequence[float]]
"""Microseconds per call, in each round."""


class Comparison(NamedTuple):
    scenario: Scenario
    section: Callable[[Scenario, Times], str]
    """Writes its part of the report."""
    least_size: int | None = 0
    """Its targets say nothing about smaller sizes. `None` if it has only its own."""

    def at(self, sizes: Sequence[int] | None) -> "Comparison":
        if sizes is None or self.least_size is None:
            return self
        fitting = [size for size in sizes if size >= self.least_size]
        return self._replace(scenario=replace(self.scenario, sizes=fitting))


def size_name(size: int) -> str:
    for shift, unit in [(30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def time_text(us: float) -> str:
    return f"{us:,.0f}" if us >= 99.95 else f"{us:#.3g}"


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def against(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x (target {target:g}x: {'met' if ratio >= target else 'NOT MET'})"


def section(scenario: Scenario, times: Times) -> str:
    """The table of one scenario, and how it stands against its targets."""
    names = list(dict.fromkeys(peer.name for peer in scenario.peers))
    heading = ["Size", "allfold", *names, "Best peer", "Ratio", "Ratio in single rounds"]
    rule = ["--:"] * (len(names) + 2) + ["---", "--:", "--:"]
    lines = [f"## {scenario.title}", "", table_row(heading), table_row(rule)]

    ratios = []
    for size in scenario.sizes:
        rounds = {c: times[Cell(scenario.ranks, size, c)] for c in scenario.contenders}
        us = {contender: median(rounds[contender]) for contender in rounds}
        # Times drift severalfold between rounds, so only those of one round are divided.
        paired = {
            peer: [a / b for a, b in zip(rounds[peer], rounds[scenario.ours], strict=True)]
            for peer in scenario.peers
        }
        best, by_round = min(paired.items(), key=lambda entry: median(entry[1]))
        ratios.append(median(by_round))
        by_name = [min(us[peer] for peer in scenario.peers if peer.name == name) for name in names]
        row = [
            size_name(size),
            *map(time_text, [us[scenario.ours], *by_name]),
            f"{best.name}, {best.settings}",
            f"{ratios[-1]:.2f}x",
            f"{min(by_round):.1f} to {max(by_round):.1f}",
        ]
        lines.append(table_row(row))

    lines += [
        "",
        f"- Geometric mean: {against(geometric_mean(ratios), scenario.target_mean)}",
        f"- Worst size: {against(min(ratios), scenario.target_least)}",
    ]
    return "\n".join(lines)
