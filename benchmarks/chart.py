"""Draws the main tables as one picture."""

import itertools
import math
import textwrap
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import embedding
import end_to_end
import open_loop
import scaling
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture
from report import TIMES, Table

_COLOURS = {"pyruntime": "#0072b2", "Triton": "#e69f00", "MLServer": "#009e73"}
_OTHER_COLOURS = ("#56b4e9", "#999999", "#cc79a7", "#d55e00", "#f0e442", "#000000")
_BARS = (
    (end_to_end.TITLE, "µs", "Median latency, one request in flight (shorter is better)"),
    (end_to_end.TITLE, "/s", "Requests a second (longer is better)"),
    (embedding.TITLE, "µs", "Text embedding: median latency (shorter is better)"),
    (embedding.TITLE, "/s", "Text embedding: texts a second (longer is better)"),
    (scaling.TITLE, TIMES, f"Growth of the cost of one unit of work (1{TIMES} is none)"),
)


def draw(tables: Mapping[str, Table], caption: str, path: Path) -> None:
    panels = [
        (title, partial(_draw_bars, tables[name], unit))
        for name, unit, title in _BARS
        if name in tables
    ]
    sweeps = {
        name.removeprefix(open_loop.TITLE): table
        for name, table in tables.items()
        if name.startswith(open_loop.TITLE)
    }
    if sweeps:
        panels.append(("Open loop, three steps (lower is better)", partial(_draw_sweeps, sweeps)))
    if not panels:
        path.unlink(missing_ok=True)  # it would be of another run
        return
    columns, rows = min(len(panels), 2), math.ceil(len(panels) / 2)
    picture = Picture(figsize=(8 * columns, 4.6 * rows), layout="constrained")
    picture.suptitle(caption)
    for place, (title, panel) in enumerate(panels, 1):
        axes = picture.add_subplot(rows, columns, place)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes)
        _, labels = axes.get_legend_handles_labels()
        across = 3 if max(map(len, labels)) <= 20 else 2
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=across, frameon=False)
    picture.savefig(path, dpi=100, bbox_inches="tight")


def _colours(names: list[str]) -> dict[str, str]:
    others = itertools.cycle(_OTHER_COLOURS)
    return {name: _COLOURS.get(name) or next(others) for name in names}


def _draw_bars(table: Table, unit: str, axes: Axes) -> None:
    """The table's figures of that unit, as a group of bars for each row."""
    rows = {
        name: figures
        for name, row in table.rows.items()
        if (figures := {column: one for column, one in row.items() if one.unit == unit})
    }
    columns = list(next(iter(rows.values())))
    height = 0.8 / len(columns)
    for place, (column, colour) in enumerate(_colours(columns).items()):
        series = [row[column] for row in rows.values()]
        places = [row + (place + 0.5) * height - 0.4 for row in range(len(rows))]
        bars = axes.barh(places, [one.value for one in series], height, color=colour, label=column)
        axes.bar_label(bars, list(map(str, series)), padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [textwrap.fill(name, 26) for name in rows])
    axes.invert_yaxis()
    values = [one.value for row in rows.values() for one in row.values()]
    if 0 < min(values) < max(values) / 50:
        axes.set(xscale="log", xlabel="logarithmic scale")
    axes.margins(x=0.15)
    if unit == TIMES:
        axes.axvline(1, color="lightgrey", zorder=0)


def _draw_sweeps(sweeps: Mapping[str, Table], axes: Axes) -> None:
    for name, colour in _colours(list(sweeps)).items():
        rows = sweeps[name].rows
        rates = [int(rate.replace(",", "")) for rate in rows]
        for column, style in ("p50", "o-"), ("p99", ".--"), ("p99.9", ".:"):
            times = [row[column].value / 1000 for row in rows.values()]
            axes.loglog(rates, times, style, color=colour, label=f"{name}, {column}")
    axes.set_xticks(
        open_loop.RATES,
        [f"{rate / 1000:g}k" if rate >= 1000 else str(rate) for rate in open_loop.RATES],
    )
    axes.yaxis.set_major_formatter("{x:g} ms")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set_xlabel("requests offered a second")
