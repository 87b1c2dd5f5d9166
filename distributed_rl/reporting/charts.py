"""Draws panels of curves as one figure with its own legend, sized for a printed page."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from distributed_rl.reporting.curves import Curve

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", "-.")
PUBLISHED_DASHES = ((0, (1, 1.5)), (0, (4, 2)), (0, (6, 1.5, 1, 1.5)))
WIDTH_INCHES = 9
GRID_COLUMNS = 4
STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.hashsalt": "report",
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}

Style = dict[str, Any]


class Panel(NamedTuple):
    title: str
    x_label: str
    """`time` is for seconds, which are then shown in a fitting unit."""
    y_label: str
    curves: dict[str, Curve]
    published: Mapping[str, Curve] = {}


def styles(labels: Sequence[str]) -> dict[str, Style]:
    """One look for each label, to be kept over all figures."""
    return {
        label: {"color": COLOURS[i % len(COLOURS)], "ls": DASHES[i // len(COLOURS) % len(DASHES)]}
        for i, label in enumerate(labels)
    }


def draw(
    panels: Sequence[Panel], looks: Mapping[str, Style], in_pairs: bool, formats: Sequence[str]
) -> dict[str, bytes]:
    """A file's contents by format. `in_pairs` puts two panels in a row, on one scale."""
    columns = min(2 if in_pairs else GRID_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    published = dict.fromkeys(label for panel in panels for label in panel.published)
    shown = {label: looks[label] for panel in panels for label in panel.curves} | {
        label: {"color": "#666666", "ls": dashes, "lw": 1.1}
        for label, dashes in zip(published, PUBLISHED_DASHES, strict=False)
    }
    width = WIDTH_INCHES if columns > 1 else 0.65 * WIDTH_INCHES
    legend_columns = max(1, int(13 * width) // (max(map(len, shown)) + 6))
    legend_height = 0.2 * math.ceil(len(shown) / legend_columns) + 0.1
    cell_width, cell_height = width / columns, 3 if columns < GRID_COLUMNS else 2
    height = rows * cell_height + legend_height

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure((width, height))
        for number, panel in enumerate(panels):
            # Fixed margins, in inches: a layout engine would triple the time for 57 games.
            row, column = divmod(number, columns)
            left, bottom = column * cell_width + 0.65, (rows - 1 - row) * cell_height + 0.5
            size = (cell_width - 0.8) / width, (cell_height - 0.8) / height
            axes = figure.add_axes((left / width, bottom / height, *size))
            if in_pairs and column:
                axes.sharey(figure.axes[-2])
            _draw_panel(axes, panel._replace(y_label="") if column else panel, shown)
        handles = [Line2D([], [], **look) for look in shown.values()]
        figure.legend(handles, list(shown), loc="upper center", ncols=legend_columns)
        files = {name: io.BytesIO() for name in formats}
        for name, file in files.items():
            undated = {"Date" if name == "svg" else "CreationDate": None, "Creator": None}
            figure.savefig(file, format=name, metadata=undated)
    return {name: file.getvalue() for name, file in files.items()}


def _draw_panel(axes: Axes, panel: Panel, looks: Mapping[str, Style]) -> None:
    end = max(curve.x[-1] for curve in panel.curves.values())
    unit, x_label = 1, panel.x_label
    if x_label == "time":
        units = ((3600, "hours"), (60, "minutes"), (1, "seconds"))
        unit, x_label = next((u, name) for u, name in units if end >= 3 * u or u == 1)
    for label, curve in {**panel.published, **panel.curves}.items():
        x, look = curve.x / unit, looks[label]
        whole = len(x) if curve.complete is None else curve.complete
        marker = "o" if len(x) < 12 and label in panel.curves else ""
        axes.plot(x[:whole], curve.y[:whole], marker=marker, ms=3, **look)
        if whole < len(x):
            rest = slice(max(whole - 1, 0), None)
            axes.plot(x[rest], curve.y[rest], marker=marker, ms=3, alpha=0.4, **look)
        if curve.low is not None and curve.high is not None:
            axes.fill_between(x, curve.low, curve.high, color=look["color"], alpha=0.18, lw=0)

    axes.set(xlabel=x_label, ylabel=panel.y_label)
    axes.set_title(panel.title, y=1)
    if any(curve.x[-1] > 5 * end for curve in panel.published.values()):
        axes.set_xscale("log")  # or a short run would vanish beside the published ones
        axes.minorticks_off()
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(FuncFormatter(_short))


def _short(value: float, _: int) -> str:
    size, suffix = next(
        (size, suffix)
        for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))
        if abs(value) >= size or size == 1
    )
    return f"{round(value / size, 10):g}{suffix}".replace("-", "−")
