"""Intervals and aggregates, after Agarwal et al. (2021). Needs neither torch nor Ray."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distributed_rl import games
from distributed_rl.intervals import CONFIDENCE, interval

RESAMPLES = 10_000
MEASURES = ("median", "iqm", "mean", "optimality_gap")


def human_normalized(game: str, score: Any) -> Any:
    """0 for the published random score and 1 for the human's; None where there is no reference."""
    reference = games.references().get(games.canonical(game))
    if reference is None:
        return None
    return (score - reference.random) / (reference.human - reference.random)


def mean_interval(values: ArrayLike) -> list[float] | None:
    """Student's interval for the mean, [low, high]. One value has none."""
    sample = np.asarray(values, float)
    return interval(sample)[1:].tolist() if len(sample) > 1 else None


def measures(scores: np.ndarray) -> dict[str, np.ndarray]:
    """The aggregates of normalised scores, [..., runs, games], each of shape [...]."""
    by_game = scores.mean(-2)
    pooled = np.sort(scores.reshape(*scores.shape[:-2], -1))
    quarter = pooled.shape[-1] // 4
    return {
        "median": np.median(by_game, axis=-1),
        "iqm": pooled[..., quarter : pooled.shape[-1] - quarter].mean(-1),
        "mean": by_game.mean(-1),
        "optimality_gap": 1 - np.minimum(pooled, 1).mean(-1),
    }


def aggregate(scores: ArrayLike | Sequence[ArrayLike]) -> dict[str, Any]:
    """Each measure as {"value", "interval"}, from [runs, games] or [runs, games, episodes].

    The intervals are percentiles of a bootstrap that redraws each game's runs on their own. One
    run has no spread between runs, so then its episodes are redrawn: that interval describes the
    checkpoint, not the method. `resampled` says which it was.
    """
    episodes = np.atleast_3d(np.asarray(scores, float))
    means = episodes.mean(-1)
    runs, game_count = means.shape
    units = means if runs > 1 else episodes[0].T  # [runs or episodes, games]
    rng = np.random.default_rng(0)
    redrawn = np.empty((RESAMPLES, runs, game_count))
    for game, column in enumerate(units.T):
        for part in np.array_split(redrawn, 1 + len(column) // 100):  # bounds the memory
            drawn = rng.choice(column, (len(part), len(column)))
            part[:, :, game] = drawn if runs > 1 else drawn.mean(1, keepdims=True)

    has_spread, tails = len(units) > 1, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    spread = measures(redrawn)
    return {
        "runs": runs,
        "games": game_count,
        "resampled": ("runs" if runs > 1 else "episodes") if has_spread else None,
        **{
            name: {
                "value": float(value),
                "interval": np.quantile(spread[name], tails).tolist() if has_spread else None,
            }
            for name, value in measures(means).items()
        },
    }
