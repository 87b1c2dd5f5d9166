"""Learning curves, and maps of the first seed's values and policy."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from distributed_rl.baselines.experiment import MAP_SIDE, Experiment
from distributed_rl.baselines.results import Result

DPI = 80
LEGEND: dict[str, Any] = {"loc": "outside right upper", "fontsize": "small", "frameon": False}
MAX_MAPS = 6
MAX_MARKED_CELLS = 400
MARKS = {"CliffWalkingEnv": "↑→↓←", "FrozenLakeEnv": "←↓→↑", "BlackjackEnv": "·H"}


class Panel(NamedTuple):
    title: str
    rows: np.ndarray  # [height, width], the feature row that each cell shows
    extent: tuple[float, ...]  # left, right, bottom, top
    axes: dict[str, Any]


def draw(folder: Path, experiment: Experiment, results: Result, rows: list[Result]) -> None:
    folder.mkdir(exist_ok=True)
    control = any(each.algorithm.control and each.algorithm.samples for each in experiment.variants)
    figures = {"curves": _curves(results, rows, control) if rows else None}
    if panels := _panels(experiment):
        figures["values"] = _maps(experiment, results, panels)
    elif len(experiment.shown) and experiment.points.shape[1] == 1:
        figures["values"] = _lines(experiment, results)
    for name, figure in figures.items():
        if figure:
            figure.savefig(folder / f"{name}.png", dpi=DPI)


def _curves(results: Result, rows: list[Result], control: bool) -> Figure:
    titles = {"charts/episodic_return": "return while learning", "charts/value_error": "RMS error"}
    keys = [key for key in titles if any(key in row for row in rows)]
    keys = keys if control else keys[-1:]  # a fixed policy's return has no curve
    figure = Figure((4.5 * len(keys) + 2.5, 3.6), layout="constrained")
    for key, axes in zip(keys, figure.subplots(1, len(keys), squeeze=False)[0], strict=True):
        everything: list[float] = []
        for place, (label, result) in enumerate(results.items()):
            if own := [row for row in rows if row["algorithm"] == label and key in row]:
                episodes, means, low, high = np.array(
                    [
                        [row.get(k) for k in ("episode", key, f"{key}_low", f"{key}_high")]
                        for row in own
                    ],
                    float,
                ).T
                name = f"{label} (diverged)" if result["diverged_seeds"] else label
                axes.plot(episodes, means, f"C{place}", label=name, linewidth=1.2)
                axes.fill_between(episodes, low, high, color=f"C{place}", alpha=0.2, linewidth=0)
                everything.extend(means)
        if key == "charts/episodic_return":
            if (best := next(iter(results.values()))["optimal_return"]) is not None:
                axes.axhline(best, color="grey", linestyle=":", label="optimum")
            # The first few episodes can be so bad that they would flatten all the rest.
            floor, top = np.quantile(everything, 0.1), max(*everything, best or everything[0])
            if top > floor and min(everything) < floor - 2 * (top - floor):
                axes.set_ylim(floor - (top - floor), top + 0.1 * (top - floor))
        elif max(everything) > 1000 * min(everything) > 0:
            axes.set_yscale("log")
        axes.set(xlabel="episode", ylabel=titles[key])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), **LEGEND)
    return figure


def _panels(experiment: Experiment) -> list[Panel]:
    rows, features = np.arange(len(experiment.points)), experiment.features
    if not len(experiment.shown):
        return []
    if experiment.kind == "BlackjackEnv" and experiment.observations.shape == (32, 11, 2):
        names = {"xlabel": "dealer shows", "ylabel": "player's sum"}
        return [
            Panel(title, rows.reshape(32, 11, 2)[21:11:-1, 1:, ace], (0.5, 10.5, 11.5, 21.5), names)
            for ace, title in enumerate((", no usable ace", ", usable ace"))
        ]
    if grid := experiment.grid:
        return [
            Panel("", rows.reshape(grid), (0, grid[1], 0, grid[0]), {"xticks": [], "yticks": []})
        ]
    if len(features.low) == 2:
        shape = experiment.observations.shape or (MAP_SIDE, MAP_SIDE)
        margin = 0.5 * (features.kind in ("table", "own"))
        (left, bottom), (right, top) = features.low - margin, features.high + margin
        names = {"xlabel": "observation[0]", "ylabel": "observation[1]"}
        return [Panel("", rows.reshape(shape).T[::-1], (left, right, bottom, top), names)]
    return []


def _maps(experiment: Experiment, results: Result, panels: list[Panel]) -> Figure:
    labels = list(results)[:MAX_MAPS]
    cells = experiment.grid
    height = min(0.5 + 3.7 * cells[0] / cells[1], 4.2) if cells else 2.9
    figure = Figure((3.7 * len(labels) + 1, height * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), len(labels), squeeze=False)
    values, actions = np.full((2, len(labels), len(experiment.points)), np.nan)
    for place, label in enumerate(labels):
        values[place, experiment.shown] = np.array(results[label]["first_seed"]["values"], float)
        actions[place, experiment.shown] = np.array(results[label]["first_seed"]["actions"], float)
    limits = np.ma.masked_invalid(values).min(), np.ma.masked_invalid(values).max()
    for (level, place), axes in np.ndenumerate(grid):
        title, rows, (left, right, bottom, top), settings = panels[level]
        aspect = "equal" if experiment.grid else "auto"
        image = axes.imshow(values[place, rows], extent=panels[level].extent, aspect=aspect)
        image.set_clim(*limits)
        axes.set(**settings)
        axes.set_title(labels[place] + title, fontsize="small")
        every = int(np.ceil(np.sqrt(rows.size / MAX_MARKED_CELLS)))
        for (down, across), action in np.ndenumerate(actions[place, rows]):
            if np.isfinite(action) and down % every == across % every == every // 2:
                marks = MARKS.get(experiment.kind, range(experiment.actions))
                x = left + (across + 0.5) * (right - left) / rows.shape[1]
                y = top - (down + 0.5) * (top - bottom) / rows.shape[0]
                colour = "black" if image.norm(values[place, rows[down, across]]) > 0.5 else "white"
                mark = axes.text(x, y, marks[int(action)], ha="center", va="center", color=colour)
                mark.set(in_layout=False, fontsize=11 / every)
    figure.colorbar(image, ax=grid, label="value")
    return figure


def _lines(experiment: Experiment, results: Result) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes, states = figure.subplots(), experiment.points[experiment.shown, 0]
    for label, result in results.items():
        axes.plot(states, np.array(result["first_seed"]["values"], float), label=label, linewidth=1)
    for truth in {tuple(result.get("true_values", ())) for result in results.values()} - {()}:
        axes.plot(states, truth, "k:", label="exact")
    axes.set(xlabel="state", ylabel="value")
    figure.legend(**LEGEND)
    return figure
