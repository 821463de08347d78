"""The kinds of target that scenarios share. A figure at one size is a median over the rounds."""

from collections.abc import Callable
from statistics import geometric_mean, median

from case import size_name
from scenario import OURS, Table, Target


def over_sizes(table: Table, figure: Callable[[int], float], least: int = 0) -> list[float]:
    if not (sizes := [size for size in table.sizes if size >= least]):
        raise LookupError(f"no size from {least} bytes up")
    return [figure(size) for size in sizes]


def mean_ratio(at_least: float) -> Target:
    def figure(table: Table) -> float:
        return geometric_mean(over_sizes(table, table.speedup))

    return Target("Mean speed-up", figure, at_least)


def worst_ratio(at_least: float, least: int = 0) -> Target:
    """For the speed-up at every size from `least` on."""

    def figure(table: Table) -> float:
        return min(over_sizes(table, table.speedup, least))

    return Target(
        f"Worst size from {size_name(least)}" if least else "Worst size", figure, at_least
    )


def cost(what: str, label: str, at_most: float, *sizes: int) -> Target:
    """For our time over that of `label`, at each of `sizes`."""

    def figure(table: Table) -> float:
        return max(median(table.ratios(OURS, label, size)) for size in sizes)

    return Target(what, figure, at_most=at_most)


def share_of_speed(what: str, label: str, at_least: float) -> Target:
    """For our speed as a share of that of `label`, at every size."""

    def figure(table: Table) -> float:
        return min(over_sizes(table, lambda size: median(table.ratios(label, OURS, size))))

    return Target(what, figure, at_least, unit="%")


def share_saved(what: str, worst: str, best: str, at_least: float, ours: str = OURS) -> Target:
    """For how far our time is on the way from that of `worst` to that of `best`, at every size."""

    def share(slow: float, own: float, fast: float) -> float:
        return (slow - own) / (slow - fast) if slow > fast else 0

    def figure(table: Table) -> float:
        labels = worst, ours, best
        return min(over_sizes(table, lambda size: median(table.paired(size, share, *labels))))

    return Target(what, figure, at_least, unit="%")
