"""Plots of a baseline run: its learning curves, and the first seed's values and policy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from distributed_rl import curve_plots
from distributed_rl.baselines.trial_setup import MAP_SIDE, TrialSetup
from distributed_rl.baselines.trial_summary import Result
from distributed_rl.curve_plots import Curve, CurvePanel

MAP_DPI = 80
MAX_MAPS = 6
MAX_MARKED_CELLS = 400
ACTION_MARKS = {"CliffWalkingEnv": "↑→↓←", "FrozenLakeEnv": "←↓→↑", "BlackjackEnv": "·H"}


class MapPanel(NamedTuple):
    """How a two-dimensional slice of the states is laid out as an image."""

    title: str
    rows: np.ndarray  # [height, width], the feature row that each cell shows
    extent: tuple[float, ...]  # left, right, bottom, top
    axes_settings: dict[str, Any]


def draw(folder: Path, setup: TrialSetup, results: Result, rows: list[Result]) -> None:
    """Writes curves.png if anything learned from play, and values.png if the states fit a page."""
    folder.mkdir(exist_ok=True)
    if rows:
        _save_curves(folder / "curves.png", _learning_panels(setup, results, rows))
    if not len(setup.shown):
        return
    map_panels = _map_panels(setup)
    if map_panels:
        _value_maps(setup, results, map_panels).savefig(folder / "values.png", dpi=MAP_DPI)
    elif setup.points.shape[1] == 1:
        _save_curves(folder / "values.png", [_value_panel(setup, results)])


def _save_curves(path: Path, panels: list[CurvePanel]) -> None:
    contents = curve_plots.draw(panels, curve_plots.styles(panels), ["png"])
    path.write_bytes(contents["png"])


def _learning_panels(setup: TrialSetup, results: Result, rows: list[Result]) -> list[CurvePanel]:
    returns = _learning_curves(results, rows, "charts/episodic_return")
    errors = _learning_curves(results, rows, "charts/value_error")
    improves_policy = any(
        variant.algorithm.control and variant.algorithm.samples for variant in setup.variants
    )
    panels = []
    # A fixed policy's return is flat, so it is drawn only if there is nothing else to draw.
    if returns and (improves_policy or not errors):
        optimum = setup.exact.optimal_return if setup.exact else None
        panels.append(_return_panel(returns, optimum))
    if errors:
        values = np.concatenate([curve.y for curve in errors.values()])
        is_wide = values.max() > 1000 * values.min() > 0
        panels.append(CurvePanel("", "episode", "RMS error", errors, has_log_y=is_wide))
    return panels


def _learning_curves(results: Result, rows: list[Result], key: str) -> dict[str, Curve]:
    curves = {}
    for label, result in results.items():
        points = [
            (row["episode"], row[key], row.get(f"{key}_low"), row.get(f"{key}_high"))
            for row in rows
            if row["algorithm"] == label and key in row
        ]
        if points:
            name = f"{label} (diverged)" if result["diverged_seeds"] else label
            curves[name] = Curve(*np.array(points, float).T)
    return curves


def _return_panel(curves: dict[str, Curve], optimum: float | None) -> CurvePanel:
    returns = np.concatenate([curve.y for curve in curves.values()])
    top = returns.max()
    references = {}
    if optimum is not None:
        last_episode = max(curve.x[-1] for curve in curves.values())
        references["optimum"] = Curve(np.array([0, last_episode]), np.full(2, optimum))
        top = max(top, optimum)
    # The first few episodes can be so bad that they would flatten all the rest.
    floor = np.quantile(returns, 0.1)
    height = top - floor
    limits = None
    if height > 0 and returns.min() < floor - 2 * height:
        limits = (floor - height, top + 0.1 * height)
    return CurvePanel("", "episode", "return while learning", curves, references, y_limits=limits)


def _value_panel(setup: TrialSetup, results: Result) -> CurvePanel:
    states = setup.points[setup.shown, 0]
    curves = {
        label: Curve(states, np.array(result["first_seed"]["values"], float))
        for label, result in results.items()
    }
    references = {}
    if setup.exact:
        for control, values in setup.exact.true_values.items():
            label = "exact, optimal policy" if control else "exact"
            references[label] = Curve(states, values[setup.shown])
    return CurvePanel("", "state", "value", curves, references)


def _map_panels(setup: TrialSetup) -> list[MapPanel]:
    rows = np.arange(len(setup.points))
    features = setup.features
    if setup.env_class == "BlackjackEnv" and setup.observations.shape == (32, 11, 2):
        hands = rows.reshape(32, 11, 2)[21:11:-1, 1:]  # sums from 21 down to 12, cards from 1
        extent = (0.5, 10.5, 11.5, 21.5)
        names = {"xlabel": "dealer shows", "ylabel": "player's sum"}
        return [
            MapPanel(", no usable ace", hands[..., 0], extent, names),
            MapPanel(", usable ace", hands[..., 1], extent, names),
        ]
    if setup.grid:
        height, width = setup.grid
        no_ticks: dict[str, Any] = {"xticks": [], "yticks": []}
        return [MapPanel("", rows.reshape(setup.grid), (0, width, 0, height), no_ticks)]
    if len(features.low) == 2:
        shape = setup.observations.shape or (MAP_SIDE, MAP_SIDE)
        margin = 0.5 if features.kind in ("table", "own") else 0.0
        left, bottom = features.low - margin
        right, top = features.high + margin
        names = {"xlabel": "observation[0]", "ylabel": "observation[1]"}
        return [MapPanel("", rows.reshape(shape).T[::-1], (left, right, bottom, top), names)]
    return []


def _value_maps(setup: TrialSetup, results: Result, panels: list[MapPanel]) -> Figure:
    """A column for each algorithm and a row for each panel, all on one colour scale."""
    labels = list(results)[:MAX_MAPS]
    values = np.full((len(labels), len(setup.points)), np.nan)
    actions = np.full_like(values, np.nan)
    for column, label in enumerate(labels):
        first_seed = results[label]["first_seed"]
        values[column, setup.shown] = np.array(first_seed["values"], float)
        actions[column, setup.shown] = np.array(first_seed["actions"], float)
    known = np.ma.masked_invalid(values)

    height = min(0.5 + 3.7 * setup.grid[0] / setup.grid[1], 4.2) if setup.grid else 2.9
    figure = Figure((3.7 * len(labels) + 1, height * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), len(labels), squeeze=False)
    aspect = "equal" if setup.grid else "auto"
    marks = ACTION_MARKS.get(setup.env_class) or [str(action) for action in range(setup.actions)]
    for (row, column), axes in np.ndenumerate(grid):
        panel = panels[row]
        image = axes.imshow(values[column, panel.rows], extent=panel.extent, aspect=aspect)
        image.set_clim(known.min(), known.max())
        axes.set(**panel.axes_settings)
        axes.set_title(labels[column] + panel.title, fontsize="small")
        _mark_actions(axes, image, actions[column, panel.rows], marks)
    figure.colorbar(image, ax=grid, label="value")
    return figure


def _mark_actions(axes: Axes, image: AxesImage, actions: np.ndarray, marks: Sequence[str]) -> None:
    """Writes the greedy action, [height, width], in each cell, or in every few if they are many."""
    left, right, bottom, top = image.get_extent()
    height, width = actions.shape
    brightness = np.ma.filled(image.norm(np.ma.asarray(image.get_array())), 0)
    stride = math.ceil(math.sqrt(actions.size / MAX_MARKED_CELLS))
    for down in range(stride // 2, height, stride):
        for across in range(stride // 2, width, stride):
            if np.isnan(actions[down, across]):
                continue
            x = left + (across + 0.5) * (right - left) / width
            y = top - (down + 0.5) * (top - bottom) / height
            mark = marks[int(actions[down, across])]
            colour = "black" if brightness[down, across] > 0.5 else "white"
            text = axes.text(x, y, mark, ha="center", va="center", color=colour)
            text.set(in_layout=False, fontsize=11 / stride)
