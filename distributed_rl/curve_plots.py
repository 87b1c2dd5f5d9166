"""Draws panels of curves as one figure with its own legend, sized for a printed page."""

import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", "-.")
REFERENCE_DASHES = ((0, (1, 1.5)), (0, (4, 2)), (0, (6, 1.5, 1, 1.5)))
WIDTH_INCHES = 9
GRID_COLUMNS = 4
RC_PARAMS: Any = {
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

LineStyle = dict[str, Any]


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    complete: int | None = None
    """How many of the points every unfinished run has reached; None for all. The rest are pale."""


class CurvePanel(NamedTuple):
    title: str
    x_label: str
    """`time` is for seconds, which are then shown in a fitting unit."""
    y_label: str
    curves: dict[str, Curve]
    references: Mapping[str, Curve] = {}
    """Published or exact results to compare with, drawn in grey. A figure takes three."""
    y_limits: tuple[float, float] | None = None
    has_log_y: bool = False


def styles(panels: Iterable[CurvePanel]) -> dict[str, LineStyle]:
    """A colour and a dash for each label, so that it looks the same in every figure."""
    labels = dict.fromkeys(label for panel in panels for label in panel.curves)
    found = {}
    for number, label in enumerate(labels):
        lap, colour = divmod(number, len(COLOURS))
        found[label] = {"color": COLOURS[colour], "ls": DASHES[lap % len(DASHES)]}
    return found


def draw(
    panels: Sequence[CurvePanel],
    line_styles: Mapping[str, LineStyle],
    formats: Sequence[str],
    in_pairs: bool = False,
) -> dict[str, bytes]:
    """A file's contents by format. `in_pairs` puts two panels in a row, on one scale."""
    legend = {label: line_styles[label] for panel in panels for label in panel.curves}
    references = dict.fromkeys(label for panel in panels for label in panel.references)
    for label, dashes in zip(references, REFERENCE_DASHES, strict=False):
        legend[label] = {"color": "#666666", "ls": dashes, "lw": 1.1}

    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = _make_figure(panels, legend, in_pairs)
        return {name: _contents(figure, name) for name in formats}


def _make_figure(
    panels: Sequence[CurvePanel], legend: Mapping[str, LineStyle], in_pairs: bool
) -> Figure:
    """Margins are fixed, in inches: a layout engine would triple the time for 57 games."""
    columns = min(2 if in_pairs else GRID_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    width = WIDTH_INCHES if columns > 1 else 0.65 * WIDTH_INCHES
    longest_label = max(len(label) for label in legend)
    legend_columns = max(1, int(13 * width) // (longest_label + 6))
    legend_height = 0.2 * math.ceil(len(legend) / legend_columns) + 0.1
    cell_width = width / columns
    cell_height = 3 if columns < GRID_COLUMNS else 2
    height = rows * cell_height + legend_height
    size = ((cell_width - 0.8) / width, (cell_height - 0.8) / height)

    figure = Figure((width, height))
    for number, panel in enumerate(panels):
        row, column = divmod(number, columns)
        left = column * cell_width + 0.65
        bottom = (rows - 1 - row) * cell_height + 0.5
        axes = figure.add_axes((left / width, bottom / height, *size))
        if column > 0 and in_pairs:
            axes.sharey(figure.axes[-2])
        if column > 0 and panel.y_label == panels[number - 1].y_label:
            panel = panel._replace(y_label="")
        _draw_panel(axes, panel, legend)
    handles = [Line2D([], [], **style) for style in legend.values()]
    figure.legend(handles, list(legend), loc="upper center", ncols=legend_columns)
    return figure


def _contents(figure: Figure, file_format: str) -> bytes:
    """Without a date, so that the same curves give the same file."""
    date_key = "Date" if file_format == "svg" else "CreationDate"
    metadata = {date_key: None, "Creator": None}
    # Long tick labels can push an axis's label past the fixed margins. An image grows to hold it.
    bounds = "tight" if file_format == "png" else None
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata=metadata, bbox_inches=bounds)
    return file.getvalue()


def _draw_panel(axes: Axes, panel: CurvePanel, line_styles: Mapping[str, LineStyle]) -> None:
    end = max(curve.x[-1] for curve in panel.curves.values())
    unit, x_label = _time_unit(end) if panel.x_label == "time" else (1, panel.x_label)
    for label, curve in {**panel.references, **panel.curves}.items():
        marker = "o" if len(curve.x) < 12 and label in panel.curves else ""
        _draw_curve(axes, curve._replace(x=curve.x / unit), line_styles[label], marker)

    axes.set(xlabel=x_label, ylabel=panel.y_label)
    axes.set_title(panel.title, y=1)
    if end > 0 and any(curve.x[-1] > 5 * end for curve in panel.references.values()):
        axes.set_xscale("log")  # or a short run would vanish beside the published ones
        axes.minorticks_off()
    else:
        if not any((curve.x < 0).any() for curve in panel.curves.values()):
            axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.xaxis.set_major_formatter(FuncFormatter(_short_number))
    if panel.has_log_y:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.yaxis.set_major_formatter(FuncFormatter(_short_number))
    if panel.y_limits:
        axes.set_ylim(panel.y_limits)


def _draw_curve(axes: Axes, curve: Curve, style: LineStyle, marker: str) -> None:
    x = curve.x
    y = curve.y
    complete = len(x) if curve.complete is None else curve.complete
    axes.plot(x[:complete], y[:complete], marker=marker, ms=3, **style)
    if complete < len(x):
        last = max(complete - 1, 0)
        axes.plot(x[last:], y[last:], marker=marker, ms=3, alpha=0.4, **style)
    if curve.low is not None and curve.high is not None:
        axes.fill_between(x, curve.low, curve.high, color=style["color"], alpha=0.18, lw=0)


def _time_unit(seconds: float) -> tuple[int, str]:
    """The length in seconds, and the name, of the largest unit that fits three times."""
    for length, name in (3600, "hours"), (60, "minutes"):
        if seconds >= 3 * length:
            return length, name
    return 1, "seconds"


def _short_number(value: float, _position: int) -> str:
    """Such as 2.5M."""
    suffix = ""
    for size, letter in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if abs(value) >= size:
            value /= size
            suffix = letter
            break
    return f"{round(value, 10):g}{suffix}".replace("-", "−")
