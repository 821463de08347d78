"""Draws latency and bandwidth against size, in colours that suit light and dark pages alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from harness.case import KIB, MIB, size_name
from harness.scenario import Table

GREY = "#7d8590"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "allfold",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], GREY),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 10,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.2,
}
LINES: dict[str, dict[str, Any]] = {
    "allfold": {"color": "#e8590c", "marker": "o", "linewidth": 2.2, "zorder": 4},
    "allfold, group memory": {"color": "#e8590c", "marker": "o", "linestyle": "--", "zorder": 4},
    "Open MPI": {"color": "#2f81f7", "marker": "s"},
    "MPICH": {"color": "#1f9e89", "marker": "^"},
    "Intel MPI": {"color": "#a371f7", "marker": "D"},
    "Floor": {"color": GREY, "linestyle": ":"},
}
TICKS = [8, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 256 * MIB]
LATENCY, BANDWIDTH = "Latency (µs)", "Size over time (GB/s)"

Lines = Mapping[str, tuple[Table, str]]
"""By their names in `LINES`: a table, and a label in it."""


def draw(path: Path, panels: Sequence[tuple[str, str, Lines]], columns: int) -> None:
    """A panel has a title, `LATENCY` or `BANDWIDTH`, and its lines."""
    rows = -(-len(panels) // columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 0.7 + 5.6 / columns * rows), layout="constrained")
        handles: dict[str, Any] = {}
        for index, (title, quantity, lines) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1, title=title, xscale="log")
            handles |= draw_lines(axes, quantity, lines)
            if index % columns == 0 or quantity != panels[0][1]:
                axes.set_ylabel(quantity)
            if index + columns >= len(panels):
                axes.set_xlabel("Bytes")
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(LINES))
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def draw_lines(axes: Any, quantity: str, lines: Lines) -> dict[str, Any]:
    handles = {}
    for name, (table, label) in lines.items():
        us = {it: median(table.rounds(label, it)) for it in table.sizes if table.has(label, it)}
        values = [time if quantity == LATENCY else size / time / 1e3 for size, time in us.items()]
        if values:
            (handles[name],) = axes.plot(list(us), values, **LINES[name])
    if quantity == LATENCY:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    axes.set_xticks(TICKS, [size_name(it).replace(" ", "").rstrip("iB") for it in TICKS])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_minor_locator(NullLocator())
    return handles
