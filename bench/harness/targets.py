"""Builds the targets that several scenarios use. A figure at one size is a median over rounds."""

from collections.abc import Callable
from statistics import geometric_mean, median

from harness.case import size_name
from harness.scenario import OURS, Table, Target


def over_sizes(table: Table, figure: Callable[[int], float], least: int = 0) -> list[float]:
    if not (sizes := [size for size in table.sizes if size >= least]):
        raise LookupError(f"no size from {least} bytes up")
    return [figure(size) for size in sizes]


def mean_ratio(at_least: float) -> Target:
    def figure(table: Table) -> float:
        return geometric_mean(over_sizes(table, table.speedup))

    return Target("Mean speed-up", figure, at_least, is_speedup=True)


def worst_ratio(at_least: float, least: int = 0) -> Target:
    """Bounds the speed-up at every size from `least` on."""

    def figure(table: Table) -> float:
        return min(over_sizes(table, table.speedup, least))

    what = f"Lowest speed-up from {size_name(least)}" if least else "Lowest speed-up"
    return Target(what, figure, at_least, is_speedup=True)


def cost(what: str, label: str, at_most: float, *sizes: int) -> Target:
    """Bounds allfold's time divided by that of `label`, at each of `sizes`."""

    def figure(table: Table) -> float:
        return max(median(table.ratios(OURS, label, size)) for size in sizes)

    return Target(what, figure, at_most=at_most)


def share_of_speed(what: str, label: str, at_least: float) -> Target:
    """Bounds allfold's speed as a share of that of `label`, at every size."""

    def figure(table: Table) -> float:
        return min(over_sizes(table, lambda size: median(table.ratios(label, OURS, size))))

    return Target(what, figure, at_least, unit="%")


def share_saved(what: str, worst: str, best: str, at_least: float, ours: str = OURS) -> Target:
    """Bounds (worst - ours) / (worst - best), of the times with those labels, at every size."""

    def share(slow: float, own: float, fast: float) -> float:
        return (slow - own) / (slow - fast) if slow > fast else 0

    def figure(table: Table) -> float:
        labels = worst, ours, best
        return min(over_sizes(table, lambda size: median(table.paired(size, share, *labels))))

    return Target(what, figure, at_least, unit="%")
