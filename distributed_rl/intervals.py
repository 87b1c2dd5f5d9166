"""The confidence interval of a mean, and how a figure with its interval is written."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


def student(degrees_of_freedom: float | np.ndarray, confidence: float = CONFIDENCE) -> np.ndarray:
    """Half the width of Student's interval, in standard errors."""
    return stdtrit(degrees_of_freedom, (1 + confidence) / 2)


def interval(samples: np.ndarray) -> np.ndarray:
    """The mean over the first axis, and the ends of Student's interval: NaN for one sample."""
    count = len(samples)
    mean = samples.mean(axis=0)
    half = np.nan
    if count > 1:
        half = student(count - 1) * samples.std(axis=0, ddof=1) / np.sqrt(count)
    return np.array([mean, mean - half, mean + half])


class Estimate(NamedTuple):
    """As text it is `12.3 [11.0, 13.6]`."""

    value: float | None
    interval: Sequence[float] | None = None
    over_episodes: bool = False
    """Marks with a † an interval that describes one checkpoint, and not the method."""
    style: str | None = None
    """A format for the numbers. Unset: up to three decimals, fewer for larger values."""

    def __str__(self) -> str:
        if self.value is None:
            return "–"
        decimals = sum(abs(self.value) < size for size in (1, 10, 1000))
        style = self.style or f"z,.{decimals}f"
        if not self.interval:
            return f"{self.value:{style}}"
        low, high = self.interval
        mark = "†" if self.over_episodes else ""
        return f"{self.value:{style}} [{low:{style}}, {high:{style}}]{mark}"
