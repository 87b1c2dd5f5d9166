"""Learning curves: smoothed, combined over seeds, and Dopamine's published ones."""

import csv
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

POINTS = 100
DOPAMINE_PROTOCOL = {
    "env.screen_size": 84,
    "env.grayscale": True,
    "env.frame_stack": 4,
    "env.frame_skip": 4,
    "env.sticky_actions": 0.25,
    "env.max_frames": 108_000,
    "env.noop_max": 0,
    "env.terminal_on_life_loss": False,
    "env.full_action_space": False,
}
DOPAMINE_AGENTS = {"DQN": "DQN", "DQN_Adam_MSE": "DQN (Adam)", "Rainbow": "Rainbow"}


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    complete: int | None = None
    """How many of the points every seed has reached; None for all."""


def binned(x: np.ndarray, y: np.ndarray, weights: np.ndarray, count: int = POINTS) -> Curve:
    """Weighted means in `count` equal stretches of x."""
    finite = np.isfinite(y)
    x, y, weights = x[finite], y[finite], weights[finite]
    bins = np.minimum(x / x.max(initial=1e-9) * count, count - 1).astype(int)
    total = np.bincount(bins, weights)
    x, y = (np.bincount(bins, v * weights)[total > 0] / total[total > 0] for v in (x, y))
    return Curve(x, y)


def over_seeds(curves: Sequence[Curve]) -> Curve:
    """The mean, lowest and highest of the seeds that have reached each x."""
    if len(curves) == 1:
        return curves[0]
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[x >= max(curve.x[0] for curve in curves)]
    shortest = min(curve.x[-1] for curve in curves)
    if len(x) > POINTS:
        x = np.union1d(np.linspace(x[0], x[-1], POINTS), max(shortest, x[0]))
    # Seeds that all ran to the end still have their last points a little apart.
    slack = x[-1] / POINTS
    y = np.array([np.where(x <= c.x[-1] + slack, np.interp(x, c.x, c.y), np.nan) for c in curves])
    complete = int((x <= shortest + slack).sum())
    return Curve(x, np.nanmean(y, 0), np.nanmin(y, 0), np.nanmax(y, 0), complete)


def follows_dopamine(settings: Mapping[str, Any]) -> bool:
    """Whether a run's frames and scores mean what Dopamine's do."""
    same = all(settings.get(key) == value for key, value in DOPAMINE_PROTOCOL.items())
    return same and len(settings["games"]) == 1


def dopamine(game: str, frames: float) -> dict[str, Curve]:
    """The published curves as far as `frames`, and their first two points in any case."""
    x, table = _dopamine_table()
    end = np.clip(frames, x[1], x[-1])
    shown = np.append(x[x < end], end)
    return {
        f"Dopamine {label}": Curve(shown, np.interp(shown, x, table[game, agent]))
        for agent, label in DOPAMINE_AGENTS.items()
        if (game, agent) in table
    }


@functools.cache
def _dopamine_table() -> tuple[np.ndarray, dict[tuple[str, str], np.ndarray]]:
    lines = Path(__file__).with_name("dopamine.csv").read_text().splitlines()
    header, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    table = {(game, agent): np.array(scores, float) for game, agent, *scores in rows}
    # Each figure is a mean over the million frames before it. Our own bins stand at their middle.
    return 1e6 * (np.array(header[2:], float) - 0.5), table
