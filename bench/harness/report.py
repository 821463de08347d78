"""Formats results as Markdown tables, for compare.py's output and for the published pages."""

from collections.abc import Iterable, Iterator, Sequence
from math import isfinite
from statistics import geometric_mean, median

from harness.case import size_name
from harness.results import Results
from harness.scenario import OURS, Comparison, Scenario, Table, Target

MISSING = "–"

Run = tuple[Scenario, Results]


def markdown(heading: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    """`alignment` has `l` or `r` for each column. Its last letter goes for any further ones."""
    rule = [{"l": "---", "r": "--:"}[it] for it in alignment.ljust(len(heading), alignment[-1])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, rule, *rows])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:.2f}"


def sized(size: int) -> str:
    return size_name(size) if size else MISSING


def has_speedup(table: Table, size: int) -> bool:
    is_measured = size in table.sizes and table.has(OURS, size)
    return is_measured and any(table.has(peer, size) for peer in table.peers)


def target_row(target: Target, table: Table, is_complete: bool) -> list[str]:
    """The target's name, its figure, its bound, and whether that is met."""
    scale = 100 if target.unit == "%" else 1
    is_least = isfinite(target.at_least)
    limit = (target.at_least if is_least else target.at_most) * scale
    bound = f"{'≥' if is_least else '≤'} {limit:g}{target.unit}"
    try:
        figure = target.figure(table)
    except LookupError:
        return [target.what, MISSING, bound, "not measured"]
    outcome = "met" if target.at_least <= figure <= target.at_most else "**NOT met**"
    text = f"{figure:.1%}" if target.unit == "%" else f"{figure:.2f}{target.unit}"
    return [target.what, text, bound, outcome if is_complete else f"{outcome}, with failures"]


def target_rows(runs: Iterable[Run]) -> Iterator[tuple[Comparison, list[list[str]]]]:
    for scenario, results in runs:
        for comparison, table in results.tables(scenario):
            figures = results.comparisons.get(comparison.title)
            is_complete = not (figures and figures.failures)
            yield comparison, [target_row(it, table, is_complete) for it in comparison.targets]


def targets(runs: Iterable[Run]) -> str:
    rows = [
        ["" if index else comparison.title, *cells]
        for comparison, checked in target_rows(runs)
        for index, cells in enumerate(checked)
    ]
    return markdown(["Case", "Measure", "Figure", "Target", ""], rows, "llrrl") if rows else ""


def derived_figures(runs: Iterable[Run]) -> str:
    """The targets' figures without their bounds, except those that `speedups` shows by size."""
    rows = []
    for scenario, results in runs:
        for comparison, table in results.tables(scenario):
            shown = [it for it in comparison.targets if not it.is_speedup or len(table.sizes) == 1]
            for index, target in enumerate(shown):
                what, figure, *_ = target_row(target, table, is_complete=True)
                rows.append(["" if index else comparison.title, what, figure])
    return markdown(["Case", "Measure", "Figure"], rows, "llr")


def speedups(runs: Iterable[Run], sizes: Sequence[int]) -> str:
    """A row for each comparison that has peers at several of `sizes`."""
    rows = []
    for scenario, results in runs:
        for comparison, table in results.tables(scenario):
            found = {size: table.speedup(size) for size in sizes if has_speedup(table, size)}
            if len(found) > 1:
                cells = {
                    size: f"**{ratio(it)}**" if it < 1 else ratio(it) for size, it in found.items()
                }
                mean = ratio(geometric_mean(found.values()))
                rows.append([comparison.title, *(cells.get(size, "") for size in sizes), mean])
    return markdown(["", *map(size_name, sizes), "Mean"], rows, "lr")


def ranges(runs: Iterable[Run]) -> str:
    """A row for each scenario, over all its comparisons and sizes."""
    rows = []
    for scenario, results in runs:
        tables = [table for _, table in results.tables(scenario)]
        if found := [
            it.speedup(size) for it in tables for size in it.sizes if has_speedup(it, size)
        ]:
            figures = min(found), geometric_mean(found), max(found)
            rows.append([scenario.title, str(len(found)), *map(ratio, figures)])
    heading = ["Scenario", "Points", "Worst", "Mean", "Best"]
    return markdown(heading, rows, "lr") if rows else ""


def losses(runs: Iterable[Run]) -> str:
    """Every size of every comparison at which a peer is faster."""
    rows, compared, lost = [], 0, 0
    for scenario, results in runs:
        for comparison, table in results.tables(scenario):
            sizes = [size for size in table.sizes if has_speedup(table, size)]
            found = [
                f"{size_name(size) if size else ''} {table.speedup(size):.2f}× {table.best_peer(size)}"
                for size in sizes
                if table.speedup(size) < 1
            ]
            compared, lost = compared + len(sizes), lost + len(found)
            if found:
                rows.append([comparison.title, "; ".join(found).strip(), str(results.rounds)])
    if not compared:
        return "No point has a peer."
    count = f"A peer is faster at {lost} of the {compared} points that have a peer."
    heading = ["Case", "Size, and our speed over the fastest peer's", "Rounds"]
    return f"{count}\n\n{markdown(heading, rows, 'llr')}" if rows else count


def times(comparison: Comparison, table: Table, settings: dict[str, list[str]]) -> str:
    def cell(label: str, size: int) -> str:
        if not table.has(label, size):
            return MISSING
        us = median(table.rounds(label, size))
        return number(1e6 / us if comparison.rate else us)

    def against_best(index: int, size: int) -> list[str]:
        if not has_speedup(table, size):
            return [MISSING] * 3
        peer = table.best_peer(size)
        ratios = table.ratios(peer, OURS, size)
        spread = f"{ratio(min(ratios))} to {ratio(max(ratios))}"
        chosen = settings[peer][index] if peer in settings else ""
        return [ratio(median(ratios)), spread, f"{peer}: {chosen}" if chosen else peer]

    heading = ["Size", *table.series]
    rows = [[sized(size), *(cell(it, size) for it in table.series)] for size in table.sizes]
    alignment = "r" * len(heading)
    if table.peers:
        heading += ["Speed-up", "In single rounds", "Fastest peer"]
        rows = [
            row + against_best(*it) for row, it in zip(rows, enumerate(table.sizes), strict=True)
        ]
        alignment += "rrl"
    unit = f"In {comparison.rate} a second.\n\n" if comparison.rate else ""
    return unit + markdown(heading, rows, alignment)


def section(scenario: Scenario, results: Results) -> str:
    """All of a scenario's times."""
    facts = f"Scenario `{scenario.name}`, at commit {results.commit}. Rounds: {results.rounds}."
    parts = [f"## {scenario.title}", f"{facts} {scenario.note}".strip()]
    for comparison, table in results.tables(scenario):
        if figures := results.comparisons.get(comparison.title):
            parts += [f"### {comparison.title}", times(comparison, table, figures.settings)]
            parts.append("\n".join(f"- {failure}" for failure in figures.failures))
    return "\n\n".join(filter(None, parts))
