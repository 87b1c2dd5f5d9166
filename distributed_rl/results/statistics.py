"""Aggregates over games and their intervals, after Agarwal et al. (2021).

Their percentile bootstrap is used where it covers what it claims, and wider intervals
elsewhere. `benchmarks/interval_coverage.py` measures each.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from distributed_rl import games
from distributed_rl.intervals import CONFIDENCE, interval, student

RESAMPLES = 5000
MEASURES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}
IQM, MEDIAN, MEAN, OPTIMALITY_GAP = range(len(MEASURES))  # places in an array of the measures
ENOUGH_SEEDS = 5  # of each game, and
ENOUGH_RUNS = 50  # in all, for the percentile bootstrap

RunScores = Mapping[str, float]
"""One run's score on each of its games."""


def human_normalized(game: str, score: Any) -> Any:
    """0 for the published random score and 1 for the human's; None where there is no reference."""
    reference = games.references().get(games.canonical(game))
    if reference is None:
        return None
    return (score - reference.random) / (reference.human - reference.random)


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's interval, [low, high]. Values that are all alike say nothing of their spread."""
    return interval(np.array(values, float))[1:].tolist() if len(set(values)) > 1 else None


def rate_interval(values: Sequence[float], are_episodes: bool) -> list[float] | None:
    """Within 0 and 1: Wilson's interval over episodes, or Student's over the seeds' rates."""
    if not 0 <= min(values) <= max(values) <= 1:
        return mean_interval(values)
    if are_episodes:
        return _wilson(float(np.mean(values)), len(values)).clip(0, 1).tolist()
    ends = mean_interval(values)
    return ends and np.clip(ends, 0, 1).tolist()


class _Strata:
    """Runs, grouped by the games that they played. The bootstrap redraws each group on its own.

    A run on several games is redrawn whole, because its scores rise and fall together.
    """

    def __init__(self, runs: Iterable[RunScores]) -> None:
        groups = collections.defaultdict(list)
        for run in runs:
            groups[tuple(sorted(run))].append([run[game] for game in sorted(run)])
        ordered = sorted(groups)
        self._tables = [np.array(sorted(groups[names])) for names in ordered]
        self.sizes = np.array([len(table) for table in self._tables])
        self.rows = [np.arange(size) for size in self.sizes]
        self.games = np.concatenate([names * len(groups[names]) for names in ordered])
        """The game of each score that `draw` returns."""
        self.are_enough = self.sizes.min() >= ENOUGH_SEEDS and self.sizes.sum() >= ENOUGH_RUNS

    def draw(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """The scores of these rows of each group: from [..., runs] each to [..., scores]."""
        parts = [table[chosen] for table, chosen in zip(self._tables, rows, strict=True)]
        return np.concatenate([part.reshape(*part.shape[:-2], -1) for part in parts], axis=-1)


def _bootstrap(rows: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> Any:
    import scipy.stats  # it takes a second, which training should not spend at its start

    return scipy.stats.bootstrap(
        rows,
        lambda *drawn, axis: statistic(drawn),
        n_resamples=RESAMPLES,
        batch=max(1, 100_000 // sum(map(len, rows))),  # bounds the memory
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    )


def aggregate(runs: Iterable[RunScores], are_episodes: bool = False) -> dict[str, Any]:
    """Each measure as {"value", "interval"}. With `are_episodes`, `runs` are those of one run."""
    strata = _Strata(runs)
    is_of_game = strata.games[:, None] == np.unique(strata.games)  # [scores, games]
    weights = is_of_game / is_of_game.sum(0)  # `scores @ weights` is each game's mean

    def measures(rows: Sequence[np.ndarray]) -> np.ndarray:
        scores = strata.draw(rows)
        by_game = scores @ weights
        pooled = np.sort(by_game if are_episodes else scores)
        quarter = pooled.shape[-1] // 4
        iqm = pooled[..., quarter : pooled.shape[-1] - quarter].mean(-1)
        gap = 1 - np.minimum(pooled, 1).mean(-1)
        return np.array([iqm, np.median(by_game, axis=-1), by_game.mean(-1), gap])

    values = measures(strata.rows)
    lows = highs = values
    if strata.sizes.min() > 1:
        result = _bootstrap(strata.rows, measures)
        half = result.standard_error * _standard_errors(strata, measures)
        lows = values - half
        highs = values + half
        lows[OPTIMALITY_GAP] = max(lows[OPTIMALITY_GAP], 0)  # no gap is negative
        low, high = _median_bounds(strata.draw(strata.rows), weights)
        lows[MEDIAN] = min(lows[MEDIAN], low)
        highs[MEDIAN] = max(highs[MEDIAN], high)
        if strata.are_enough:  # the others' percentiles cover too little even then
            lows[IQM] = result.confidence_interval.low[IQM]
            highs[IQM] = result.confidence_interval.high[IQM]
    return {
        name: {"value": float(value), "interval": _unless_empty(low, high)}
        for name, value, low, high in zip(MEASURES, values, lows, highs, strict=True)
    }


def _median_bounds(scores: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The medians of the ends of each game's 80% interval.

    Noise in many games' means shifts their median, by an amount that the bootstrap cannot see.
    """
    means = scores @ weights
    freedom = np.count_nonzero(weights, axis=0) - 1
    variances = ((scores[:, None] - means) ** 2 * weights).sum(0)
    half = student(freedom, confidence=0.8) * np.sqrt(variances / freedom)
    return float(np.median(means - half)), float(np.median(means + half))


def _standard_errors(strata: _Strata, measures: Callable[..., np.ndarray]) -> np.ndarray:
    """How many of the bootstrap's standard errors reach an end of Student's interval.

    The bootstrap's variance is too small by (n − 1)/n. The degrees of freedom are Welch's: they
    are few if few groups cause most of the variance.
    """
    sizes = strata.sizes
    if sizes.min() >= 20:  # Welch's would change little, at a cost that grows with the square
        return student(sizes.min() - 1) * np.sqrt(sizes.min() / (sizes.min() - 1))
    group = np.repeat(np.arange(len(sizes)), sizes)[:, None]
    own_row = np.concatenate(strata.rows)[:, None]
    # What each measure would be if one run stood for its whole group: [measures, runs].
    alone = measures([np.where(group == k, own_row, rows) for k, rows in enumerate(strata.rows)])
    parts = np.split(alone, sizes.cumsum()[:-1], axis=1)
    variances = np.array([part.var(axis=1) for part in parts]).T / (sizes - 1) + 1e-30
    shares = variances / variances.sum(1, keepdims=True)
    freedom = 1 / (shares**2 @ (1 / (sizes - 1)))
    variance_correction = shares @ (sizes / (sizes - 1))
    return student(freedom) * np.sqrt(variance_correction)


def improvement(ours: Iterable[RunScores], theirs: Iterable[RunScores]) -> dict[str, Any]:
    """The probability that one of our runs beats one of theirs, on one of the games of both."""
    first = _Strata(ours)
    second = _Strata(theirs)

    def probability(rows: Sequence[np.ndarray]) -> np.ndarray:
        x = first.draw(rows[: len(first.rows)])
        y = second.draw(rows[len(first.rows) :])
        leads = [
            np.sign(x[..., first.games == game, None] - y[..., None, second.games == game])
            for game in np.unique(first.games)
        ]
        return (1 + np.mean([lead.mean((-2, -1)) for lead in leads], axis=0)) / 2

    value, low, high = _share([first, second], probability)
    return {"value": float(value), "interval": [float(low), float(high)]}


def profile(runs: Iterable[RunScores], thresholds: np.ndarray) -> np.ndarray:
    """The share of scores above each threshold, and its interval's ends: [3, thresholds]."""
    strata = _Strata(runs)
    return _share([strata], lambda rows: (strata.draw(rows)[..., None] > thresholds).mean(-2).T)


def _share(samples: Sequence[_Strata], statistic: Callable[..., np.ndarray]) -> np.ndarray:
    """A figure between 0 and 1, with Wilson's interval where the bootstrap's would not hold."""
    rows = [each for sample in samples for each in sample.rows]
    value = statistic(rows)
    count = min(len(sample.sizes) * sample.sizes.min() for sample in samples)
    ends = _wilson(value, count)
    if all(sample.are_enough for sample in samples):
        low, high = _bootstrap(rows, statistic).confidence_interval
        ends = np.where(low < high, [low, high], ends)
    return np.array([value, *ends.clip(0, 1)])


def _wilson(share: float | np.ndarray, count: int) -> np.ndarray:
    prior = student(np.inf) ** 2 / count
    half = np.sqrt(prior * share * (1 - share) + prior**2 / 4)
    return np.array([share + prior / 2 - half, share + prior / 2 + half]) / (1 + prior)


def _unless_empty(low: float, high: float) -> list[float] | None:
    return [float(low), float(high)] if high - low > 1e-9 else None
