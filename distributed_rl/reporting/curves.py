"""Curves: smoothed, combined over seeds and games, and Dopamine's published ones."""

import collections
import csv
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distributed_rl import games
from distributed_rl.config.training import Config
from distributed_rl.curve_plots import Curve
from distributed_rl.intervals import interval
from distributed_rl.results import statistics, summary

POINTS = 100
IQM_POINTS = 20  # of training episodes: each takes a bootstrap
SEEDS_FOR_BAND = 3  # with two, an interval is six times as wide as the gap between them
DOPAMINE_PROTOCOL = {
    "screen_size": 84,
    "grayscale": True,
    "frame_stack": 4,
    "frame_skip": 4,
    "noop_max": 0,
    "sticky_actions": 0.25,
    "max_frames": 108_000,
    "terminal_on_life_loss": False,
    "full_action_space": False,
}
DOPAMINE_AGENTS = {"DQN": "DQN", "DQN_Adam_MSE": "DQN (Adam)", "Rainbow": "Rainbow"}


class SeedCurve(NamedTuple):
    """One run's curve on one game."""

    run: Path
    game: str
    curve: Curve
    is_finished: bool


def binned(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, count: int = POINTS, end: float = 0
) -> Curve:
    """Weighted means in `count` equal stretches of x. The last mean is held until `end`."""
    finite = np.isfinite(y)
    x = x[finite]
    y = y[finite]
    weights = weights[finite]
    bins = np.minimum(x / x.max(initial=1e-9) * count, count - 1).astype(int)
    totals = np.bincount(bins, weights)
    is_filled = totals > 0
    mean_x = np.bincount(bins, x * weights)[is_filled] / totals[is_filled]
    mean_y = np.bincount(bins, y * weights)[is_filled] / totals[is_filled]
    if len(mean_x) and mean_x[-1] < end:
        return Curve(np.append(mean_x, end), np.append(mean_y, mean_y[-1]))
    return Curve(mean_x, mean_y)


def over_seeds(seeds: Sequence[SeedCurve], is_exact: bool) -> Curve:
    """The mean of the seeds that have come as far as each x, with its interval."""
    if len(seeds) == 1:
        return seeds[0].curve
    x, y = _line_up(seeds, is_exact, POINTS)
    apart = sorted((seed.curve for seed in seeds), key=lambda curve: curve.x[-1])
    seeds_at_x = np.isfinite(y).sum(0)
    pooled_points = np.count_nonzero(seeds_at_x > 1)
    has_a_line = any(len(curve.x) > 1 for curve in apart)
    if is_exact and pooled_points < 2 and has_a_line:
        # They do not line up, so each gets a line of its own. A NaN lifts the pen.
        pieces = [np.insert([curve.x, curve.y], 0, np.nan, axis=1) for curve in apart]
        return Curve(*np.hstack(pieces))
    mean, low, high = np.array([interval(column[np.isfinite(column)]) for column in y.T]).T
    low[seeds_at_x < SEEDS_FOR_BAND] = np.nan
    reached = min((seed.curve.x[-1] for seed in seeds if not seed.is_finished), default=np.inf)
    return Curve(x, mean, low, high, complete=int((x <= reached).sum()))


def iqm(seeds: Sequence[SeedCurve], is_exact: bool) -> Curve:
    """Over the games with a human score, as far as every run has come. It needs two games."""
    rated = [seed for seed in seeds if seed.game in games.references()]
    counts = collections.Counter(seed.game for seed in rated)
    if len(counts) < 2:
        return Curve(np.empty(0), np.empty(0))
    x, y = _line_up(rated, is_exact, IQM_POINTS)
    is_whole = np.isfinite(y).all(0)
    points = []
    for column in y.T[is_whole]:
        runs: dict[Path, dict[str, float]] = collections.defaultdict(dict)
        for seed, score in zip(rated, column, strict=True):
            runs[seed.run][seed.game] = statistics.human_normalized(seed.game, score)
        found = statistics.aggregate(runs.values())["iqm"]
        has_band = found["interval"] and min(counts.values()) >= SEEDS_FOR_BAND
        low, high = found["interval"] if has_band else (np.nan, np.nan)
        points.append([found["value"], low, high])
    return Curve(x[is_whole], *np.reshape(points, (-1, 3)).T)


def profile(normalized: Sequence[summary.Score], thresholds: np.ndarray) -> Curve:
    share, low, high = statistics.profile(summary.as_runs(normalized), thresholds)
    seeds = min(collections.Counter(score.series.game for score in normalized).values())
    if seeds < SEEDS_FOR_BAND:
        return Curve(thresholds, share)
    return Curve(thresholds, share, low, high)


def _line_up(
    seeds: Sequence[SeedCurve], is_exact: bool, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The x, and [seeds, x] with NaN past a seed's end. Exact scores are never interpolated."""
    curves = [seed.curve for seed in seeds]
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    if is_exact:
        is_shared = [np.isin(x, curve.x) | (x > curve.x[-1]) for curve in curves]
        x = x[np.all(is_shared, axis=0)]
    else:
        x = x[x >= max(curve.x[0] for curve in curves)]
        if len(x) > most:
            first_end = max(x[0], min(curve.x[-1] for curve in curves))
            x = np.union1d(np.linspace(x[0], x[-1], most), first_end)
    return x, np.array([np.interp(x, curve.x, curve.y, right=np.nan) for curve in curves])


def follows_dopamine(config: Config) -> bool:
    """Whether a run's frames and scores mean what Dopamine's do."""
    protocol = config.env.atari_protocol()
    return DOPAMINE_PROTOCOL.items() <= protocol.items() and len(config.games) == 1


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
